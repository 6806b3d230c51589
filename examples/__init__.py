"""Runnable examples. Start each with `python -m examples.NAME` from the checkout."""
