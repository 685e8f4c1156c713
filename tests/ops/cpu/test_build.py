"""Building the CPU kernels, each time in a new process, as a start does."""

import os
import shutil
import subprocess
import sys

import pytest

from intarsia.ops import host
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


@pytest.fixture
def cached_library(tmp_path):
    name = f"kernels-{load_library().key}.so"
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
