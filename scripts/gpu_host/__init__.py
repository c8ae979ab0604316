"""All the work that needs a GPU, from a bare checkout: `python -m scripts.gpu_host`.

It must start where nothing is installed, so it imports only the standard library, and itself by
relative names. jshard runs in other processes.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class UsageError(Exception):
    """A mistake of the user's, which ends the command with status 2."""
