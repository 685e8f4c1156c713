"""Kernels, per back end. Internal."""
