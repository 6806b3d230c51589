"""One optimizer step: the plan of leaves, their scalar table, and dispatch to backends."""
