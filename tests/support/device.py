"""What the tests in tests/device share."""

import jax
import numpy as np
import pytest

from intarsia.ops.registry import choose_attention

# Without a number of pages, an engine would take all of an accelerator's memory.
ENGINE = {"max_num_batched_tokens": 48, "block_size": 16, "num_gpu_blocks_override": 128}


def attention_or_skip(backend, cache_dtype):
    try:
        kernel = choose_attention(backend, jax.default_backend(), 8192, None, cache_dtype=np.dtype(cache_dtype))
    except ValueError as refusal:
        pytest.skip(f"not available: {refusal}")
    assert kernel.name == backend
    return kernel


def slow(*values):
    """A case that `make gpu-report ARGS=--small` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)
