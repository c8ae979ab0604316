"""The tables of overlap on the results page."""
