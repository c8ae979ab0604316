"""`python -m jshard`, for a checkout in which the command is not installed."""

import runpy

runpy.run_module("jshard.scripts.main", run_name="__main__")
