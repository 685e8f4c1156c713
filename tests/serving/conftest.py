import functools

import pytest


@pytest.fixture(scope="session")
def cramped_of(start):
    """Engines with hooks, and with so few pages that a full batch is preempted."""
    from tests.support.tiny_hooks import HOOKS  # here, since some tests also run where there is no torch

    pages = {"gpt-oss": 16, "gemma2": 16}  # their windows give pages back

    @functools.cache
    def cramped_of(name):
        return start(name, num_gpu_blocks_override=pages.get(name, 20), max_model_len=64, hooks=HOOKS)

    return cramped_of


@pytest.fixture
def hooked(cramped_of):
    llm = cramped_of("llama")
    llm.reset_prefix_cache()
    return llm
