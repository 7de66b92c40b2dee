"""Releases, the promotion gate, the promotion log and garbage collection."""
