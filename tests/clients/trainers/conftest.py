"""`intarsia serve` with the real SmolLM2, and with the flags that trainers need."""

import sys

import pytest

from tests.support.reference import REAL_MODEL
from tests.support.serving import serve_in_process

FOR_TRAINERS = "--enable-lora --max-loras 2 --allow-runtime-lora-updating --server-dev-mode"
EXACT = "--dtype float32 --logprobs-mode processed_logprobs"
SMALL = "--max-model-len 128 --max-num-seqs 16 --max-num-batched-tokens 16"


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    command = [sys.executable, "-m", "intarsia", "serve", REAL_MODEL, *f"{FOR_TRAINERS} {EXACT} {SMALL}".split()]
    with serve_in_process(command, tmp_path_factory.mktemp("server") / "log") as url:
        yield url
