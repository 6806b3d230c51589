"""Checked options, and the state and hyperparameters that they lay out."""
