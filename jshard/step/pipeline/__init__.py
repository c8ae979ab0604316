"""Pipeline parallelism, as one program that every stage runs. See docs/pipelines.md."""
