"""torchflow inside other libraries. Each module imports its library only when it is imported."""
