"""What happens to one element, as functions that serve whole leaves and kernel tiles alike."""
