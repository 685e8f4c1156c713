"""Checks and times Intarsia on this machine's GPU or TPU: `make gpu-report`. See docs/accelerators.md."""
