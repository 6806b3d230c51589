"""The arithmetic, as functions of values that serve whole leaves and kernel tiles alike."""
