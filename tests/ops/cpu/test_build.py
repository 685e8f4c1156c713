"""Building the CPU kernels, each time in a new process, as a start does."""

import os
import shutil
import subprocess
import sys

import pytest

from intarsia.ops import host
from intarsia.ops.cpu import prebuilt
from intarsia.ops.cpu.library import load_library

LOAD = """
import logging
from intarsia.ops.cpu.library import load_library
logging.basicConfig(level="INFO")
print(load_library() is not None, load_library() is not None)
"""
QUICK_COMPILER = """sh -c 'c++ "$@" -O0' sh"""


def load(cache, **environment):
    environment = {**os.environ, "INTARSIA_CACHE_DIR": str(cache), "CXX": "", "JAX_PLATFORMS": "cpu", **environment}
    run = subprocess.run([sys.executable, "-c", LOAD], env=environment, capture_output=True, text=True, check=True)
    return run.stdout.split(), run.stderr


def units_in(cache):
    return sorted(path.name.split("-")[1] for path in cache.glob("kernels-*.so"))


@pytest.fixture
def cached_library(tmp_path):
    name = f"kernels-tokenwise-{load_library().key}.so"
    return tmp_path / os.path.basename(shutil.copy(host.cache_dir() / name, tmp_path))


def test_a_cached_library_needs_no_compiler(cached_library):
    assert load(cached_library.parent, PATH="") == (["True", "True"], "")


@pytest.mark.install
def test_a_damaged_library_is_rebuilt(cached_library):
    cached_library.write_bytes(cached_library.read_bytes()[:20_000])
    loaded, log = load(cached_library.parent, CXX=QUICK_COMPILER)
    assert loaded == ["True", "True"]
    assert "is damaged" in log
    assert cached_library.stat().st_size > 20_000


@pytest.mark.install
def test_an_unwritable_cache_costs_only_a_build(tmp_path):
    (tmp_path / "file").touch()
    loaded, log = load(tmp_path / "file" / "cache", CXX=QUICK_COMPILER)
    assert loaded == ["True", "True"]
    assert "cannot be cached" in log


@pytest.mark.parametrize(
    ("environment", "cause"), [({"PATH": ""}, "no C++ compiler"), ({"CXX": "false"}, "false failed")]
)
def test_without_a_working_compiler_it_says_so_once(tmp_path, environment, cause):
    loaded, log = load(tmp_path, **environment)
    assert loaded == ["False", "False"]
    assert log.count(cause) == 1
    assert "XLA" in log


def test_a_kernel_that_can_no_longer_be_built_says_so(cached_library):
    environment = os.environ | {"INTARSIA_CACHE_DIR": str(cached_library.parent), "CXX": "false"}
    script = LOAD + "load_library().target('recurrence')"
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "OSError: The CPU kernel recurrent cannot be built: false failed" in run.stderr


@pytest.mark.install
def test_a_model_builds_only_its_own_kernels_and_a_lost_one_is_built_again(folder_of, tmp_path):
    options = "dtype='float32', max_num_batched_tokens=1, max_model_len=32"
    script = f"from intarsia import LLM; print(LLM({str(folder_of('llama'))!r}, {options}).generate('a')[0].finished)"
    environment = os.environ | {"INTARSIA_CACHE_DIR": str(tmp_path), "CXX": QUICK_COMPILER}
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "True\n"
        assert units_in(tmp_path) == ["attention_float32", "matmul_float32", "tokenwise"]
        next(tmp_path.glob("kernels-attention*")).unlink()  # as eviction may, while the programs that call it stay


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("avx2 fma f16c", None),
        ("avx2 fma f16c bmi2 avx512f", "avx2"),
        ("avx2 fma f16c bmi2 avx_vnni", "avx2-vnni"),
        ("avx2 fma f16c bmi2 avx512f avx512bw avx512dq avx512vl avx512_bf16", "avx512"),
        ("avx2 fma f16c bmi2 avx512f avx512bw avx512dq avx512vl avx512_vnni avx512_bf16 amx_tile", "avx512-bf16"),
    ],
)
def test_a_wheels_kernels_need_no_feature_that_the_processor_lacks(features, expected):
    assert prebuilt.best_for(f"Linux x86_64 ['flags\\t\\t: {features}']", "x86_64") == expected
