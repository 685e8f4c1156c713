"""Serves the routes that trainers call."""
