"""The main module of a replica's process. Its options come over standard input, so that no key shows in `ps`."""

import os
import pickle
import signal
import sys
import threading


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # This returns once the router's end of the pipe has closed, however it ended.
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    cores = pickle.load(sys.stdin.buffer)
    if cores:
        os.sched_setaffinity(0, cores)
    run = pickle.load(sys.stdin.buffer)  # This imports the package, whose threads must start on those cores.
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    run()
