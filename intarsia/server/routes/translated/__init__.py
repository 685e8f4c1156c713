"""Holds what the Responses and Messages APIs share. Each turns its request into a chat, and its deltas into events."""
