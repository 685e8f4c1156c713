"""Layers whose state has a fixed size: the gated recurrence of Gated DeltaNet and Mamba-2, and short convolutions."""
