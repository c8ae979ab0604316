"""The integer program that chooses each operation's layout on the tensor axes."""
