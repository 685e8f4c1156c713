"""The CPU kernels' own threads, each time in a new process."""

import json
import os
import subprocess
import sys

import pytest

from intarsia.ops.cpu.library import load_library

RUN = """
import hashlib, json, time
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np, psutil
from intarsia.ops.matmul.linear import linear
from intarsia.ops.registry import choose_matmul

def threads():
    return {thread.id for thread in psutil.Process().threads()}

random = np.random.default_rng(0)
weights = random.normal(size=(3000, 500)).astype(np.float32)
x = random.normal(size=(300, 500)).astype(np.float32)
weight_format = choose_matmul("cpu", "cpu").format(np.dtype("bfloat16"), may_round=True)
before = threads()
matrix = weight_format.leaf(weight_format.pack(weights), weights.shape)
workers = threads() - before

def digest(_):
    return hashlib.sha256(np.asarray(jax.jit(linear)(x, matrix))).hexdigest()

digests = set(ThreadPoolExecutor(3).map(digest, range(12)))

def are_asleep():
    return all(psutil.Process(worker).status() == psutil.STATUS_SLEEPING for worker in workers)

deadline = time.monotonic() + 30
while not are_asleep() and time.monotonic() < deadline:
    time.sleep(0.05)
print(json.dumps([len(workers), are_asleep(), sorted(digests | {digest(0)})]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the state of each thread")
def test_any_number_of_threads_gives_the_same_bits_and_sleeps_when_idle():
    assert load_library()
    found = {}
    for count in (1, 7):
        environment = os.environ | {"INTARSIA_NUM_THREADS": str(count), "JAX_PLATFORMS": "cpu"}
        output = subprocess.check_output([sys.executable, "-c", RUN], env=environment)
        workers, are_asleep, [found[count]] = json.loads(output)
        assert (workers, are_asleep) == (count - 1, True)
    assert found[1] == found[7]
