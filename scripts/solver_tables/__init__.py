"""The solver's tables on the results page."""
