"""Attention kernels for accelerators. On a CPU they are interpreted."""
