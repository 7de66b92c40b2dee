"""Datasets: the readers for users' files, row validation, splits, and the stored table of items."""
