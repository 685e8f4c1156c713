"""What each `intarsia` command does. Internal: the command line is the interface."""
