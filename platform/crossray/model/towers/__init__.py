"""Towers: the networks that map one modality to the joint embedding space.

Shapes in this package use B for the batch size, T for the sequence length, H for the hidden size and D for the
embedding dimension. A "layer" is one Transformer block.
"""
