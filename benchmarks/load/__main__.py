"""`python -m benchmarks.load [streams | CASE ...]`. docs/performance.md says what the figures mean."""

import sys

from benchmarks.load import hostile, streams

if __name__ == "__main__":
    names = sys.argv[1:] or ["streams", *hostile.CASES]
    if "streams" in names:
        names.remove("streams")
        streams.report()
    if names:
        hostile.report(names)
