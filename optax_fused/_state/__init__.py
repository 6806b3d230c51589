"""Checked options, and the state that they lay out."""
