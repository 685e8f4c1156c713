"""Encoders that make rows: vision towers and those of users, behind one interface."""
