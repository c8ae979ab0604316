"""Find layers, attention, heads and experts in a traced loss, and give them to `jshard.nn`."""
