"""Checks what a user sent and makes requests of it, on the caller's thread."""
