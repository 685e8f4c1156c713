"""Bucket ladders, ahead-of-time programs and their disk cache. Internal."""
