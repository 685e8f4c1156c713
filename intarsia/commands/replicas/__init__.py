"""Runs `intarsia serve --data-parallel-size N`: a process for each replica, and a router in this one."""
