"""The scheduler, which puts every collective behind a kernel that does not need it."""
