"""Working with what surrounds us: the chains and wrappers of Optax, and saved states."""
