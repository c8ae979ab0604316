"""The parts of `jshard train`."""
