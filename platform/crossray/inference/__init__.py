"""Runs saved models: the encoder, its bf16, fp32 and int8 engines, and the cache of their outputs."""
