"""The benchmark suite. README.md explains it."""
