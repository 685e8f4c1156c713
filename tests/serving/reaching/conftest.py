import functools

import pytest


@pytest.fixture(scope="session")
def cramped_of(start):
    """Engines with so few pages that a full batch is preempted."""
    return functools.cache(lambda family: start(family, num_gpu_blocks_override=20, max_model_len=64))
