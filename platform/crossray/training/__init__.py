"""Batch sampling, the optimizer step, the training loop and checkpoints. This package does not depend on Ray."""
