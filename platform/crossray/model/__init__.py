"""The dual encoder: its specification, towers, heads and rerankers, and how it is imported, saved and loaded."""
