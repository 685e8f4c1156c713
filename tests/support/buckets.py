from unittest import mock

from intarsia.compile_cache.buckets import Ladder


def one_bucket():
    """A context in which an engine compiles one backbone and one sampler, and so pads every step to the largest."""
    return mock.patch.object(Ladder, "up_to", lambda limit, small, growth=2: Ladder((limit,)))
