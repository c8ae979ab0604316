"""GPU profiles, compile-only devices, and what a kernel or a collective costs."""
