"""The running program: its processes, its watchdog and JAX's queues and caches."""
