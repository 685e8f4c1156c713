"""Reads videos, and the rows that a vision tower has made of them."""
