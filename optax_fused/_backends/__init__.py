"""Three ways to move memory through the one rule: `lax`, `gpu` and `tpu`."""
