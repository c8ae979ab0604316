"""What a run shows of itself: rows, lines of progress, traces and a plot."""
