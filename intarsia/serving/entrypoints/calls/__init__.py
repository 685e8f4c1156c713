"""Holds the work behind the methods of `LLM`, with a file for each kind of call."""
