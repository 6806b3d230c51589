"""Three ways to move memory through a program: `lax`, `gpu` and `tpu`."""
