"""Ragged paged attention: one contract, a plain reference, and a kernel for each back end."""
