"""Serves the routes of Anthropic's Messages API."""
