"""The disk cache serves no stale program, and neither hides a bug nor trips over a program that it cannot hold."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import intarsia
from intarsia.compile_cache import programs, source
from intarsia.compile_cache.programs import Program, load_or_compile
from intarsia.ops import host
from tests.support.backends import cpu_mesh

SPEC = jax.ShapeDtypeStruct((3,), np.float32)
DOUBLE = Program("double", lambda x: 2 * x, (), (SPEC,))
ONES = np.ones(3, np.float32)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INTARSIA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_source_is_read_when_the_package_is_imported(tmp_path):
    shutil.copytree(Path(intarsia.__file__).parent, tmp_path / "intarsia", ignore=shutil.ignore_patterns("*.pyc"))
    script = """
import intarsia
open("intarsia/model/rope.py", "a").write("# edited")
from intarsia.compile_cache import source
print(source.source_digest(), source.source_has_changed())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == [source.source_digest(), "True"]


def test_after_an_edit_the_cache_is_neither_read_nor_written(cache, monkeypatch, caplog):
    load_or_compile([DOUBLE], cpu_mesh(), progress=False)
    [entry] = cache.iterdir()
    stored = entry.read_bytes()
    monkeypatch.setattr(source, "_digest_on_disk", lambda: "edited")
    edited = Program("double", lambda x: 3 * x, (), (SPEC,))
    assert load_or_compile([edited], cpu_mesh(), progress=False)["double"](ONES).tolist() == [3, 3, 3]
    assert [path.read_bytes() for path in cache.iterdir()] == [stored]
    assert "source has changed" in caplog.text


def test_a_gpus_driver_is_part_of_the_key(monkeypatch):
    gpu = SimpleNamespace(platform="gpu", device_kind="H100", client=jax.devices()[0].client)
    mesh = SimpleNamespace(devices=np.array([gpu]), device_ids=np.array([0]))

    def key_with(driver):
        monkeypatch.setattr(programs.accelerators, "gpu_driver", lambda: driver)
        return programs._environment(mesh)

    assert key_with("580.65.06") == key_with("580.65.06") != key_with("580.82.07")


def test_a_program_that_calls_back_into_python_runs_and_the_others_are_still_stored(cache, caplog):
    calling = Program("calling", lambda x: jax.pure_callback(np.negative, SPEC, x), (), (SPEC,))
    ready = load_or_compile([calling, DOUBLE], cpu_mesh(), progress=False)
    assert ready["calling"](ONES).tolist() == [-1, -1, -1]
    assert [entry.name.split("-")[0] for entry in cache.iterdir()] == ["double"]
    assert "calling cannot be cached" in caplog.text


def test_a_bug_in_loading_is_not_taken_for_a_damaged_entry(cache, monkeypatch):
    load_or_compile([DOUBLE], cpu_mesh(), progress=False)
    monkeypatch.setattr(programs.serialize_executable, "deserialize_and_load", lambda: None)
    with pytest.raises(TypeError, match="positional arguments"):
        load_or_compile([DOUBLE], cpu_mesh(), progress=False)


def test_a_full_cache_evicts_what_has_been_unused_longest(cache, monkeypatch):
    monkeypatch.setenv("INTARSIA_CACHE_MAX_BYTES", "3500")
    for age, name in enumerate("abc"):
        host.write_entry(name, bytes(1000))
        os.utime(cache / name, (age, age))
    (cache / "notes.txt").write_bytes(bytes(9999))
    os.utime(cache / "notes.txt", (0, 0))
    assert host.read_entry("a") == bytes(1000)
    host.write_entry("d", bytes(1000))
    assert sorted(path.name for path in cache.iterdir()) == ["a", "c", "d", "notes.txt"]

    host.write_entry("larger than the limit", bytes(5000))
    assert sorted(path.name for path in cache.iterdir()) == ["larger than the limit", "notes.txt"]
