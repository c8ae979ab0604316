"""`jshard check`: a preflight of the attached devices."""
