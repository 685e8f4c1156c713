"""The real server on a fake device, under many streams and under hostile requests."""
