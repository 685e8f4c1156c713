"""Quantized checkpoints: what their configs say, how their tensors are stored, and the model that results."""
