"""Checks and times Intarsia on this machine's GPU, in under ten minutes: `make gpu-report`. See docs/gpu-report.md."""
