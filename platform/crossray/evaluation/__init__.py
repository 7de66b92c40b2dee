"""Retrieval metrics, their confidence intervals, and the slices of a test set that are evaluated separately."""
