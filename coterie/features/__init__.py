"""Converts events to the arrays and sparse matrices that the models read."""
