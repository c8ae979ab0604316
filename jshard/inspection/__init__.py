"""What the compiler made of a step: its memory, its collectives and what they make wait."""
