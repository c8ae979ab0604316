"""`jshard bench`: suites of contenders, each measured in a process of its own."""
