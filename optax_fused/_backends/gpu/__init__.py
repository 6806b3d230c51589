"""The Mosaic GPU backend."""
