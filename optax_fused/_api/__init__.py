"""The public functions: constructors, `step`, and tools that read or convert a state."""
