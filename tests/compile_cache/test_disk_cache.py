from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from intarsia.compile_cache import events, programs
from intarsia.compile_cache.programs import Program, load_or_compile
from tests.support.backends import cpu_mesh
from tests.support.reference import greedy

TRACES = []


def scale(factor, x):
    TRACES.append(factor)
    return x * factor


PROGRAM = Program("scale", scale, (2,), (jax.ShapeDtypeStruct((3,), np.float32),))


def was_compiled(program=PROGRAM):
    before = len(TRACES)
    compiled = load_or_compile([program], cpu_mesh(), progress=False)["scale"]
    np.testing.assert_array_equal(compiled(np.ones(program.arguments[0].shape, np.float32)), program.static[0])
    return len(TRACES) > before


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INTARSIA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_start_of_a_model_compiles_nothing_and_shows_progress(llm, start, reference, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    before = events.compilations()
    [output] = start(all_buckets=True, use_tqdm_on_load=True).generate([1, 2, 3], greedy())
    assert events.compilations() == before
    reference.assert_same(output, reference.embed([1, 2, 3]))
    shown = capsys.readouterr().err
    assert "Loading weights: 100%" in shown and "Preparing programs: 100%" in shown


def test_an_entry_is_loaded_without_tracing(cache):
    assert [was_compiled(), was_compiled()] == [True, False]
    assert cache.stat().st_mode & 0o077 == 0


def test_whatever_could_change_a_program_misses_the_cache(cache, monkeypatch):
    assert was_compiled()
    assert was_compiled(replace(PROGRAM, static=(3,)))
    assert was_compiled(replace(PROGRAM, arguments=(jax.ShapeDtypeStruct((4,), np.float32),)))
    with jax.default_matmul_precision("bfloat16"):
        assert was_compiled()
    monkeypatch.setattr(jax, "__version__", "9.9")
    assert was_compiled()
    monkeypatch.setattr(programs, "source_digest", lambda: "edited")
    assert was_compiled()
    monkeypatch.setattr(programs.host, "processor", lambda: "another")
    assert was_compiled()


@pytest.mark.parametrize(
    "damage",
    [
        lambda d: b"",
        lambda d: d[: len(d) // 2],
        lambda d: d[:99] + bytes([d[99] ^ 1]) + d[100:],
        lambda d: d.replace(b"entry 1", b"entry 0"),
    ],
    ids=["empty", "cut", "flipped bit", "older format"],
)
def test_a_damaged_entry_costs_one_compile_and_one_line(cache, caplog, damage):
    was_compiled()
    [entry] = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [was_compiled(), was_compiled()] == [True, False]
    assert ["damaged" in record.message for record in caplog.records if record.levelname == "WARNING"] == [True]


def test_an_unwritable_cache_costs_compiles_and_one_line(cache, caplog):
    cache.touch()  # a file in the folder's place stops even root
    assert len(load_or_compile([PROGRAM, replace(PROGRAM, name="other")], cpu_mesh(), progress=False)) == 2
    assert ["cannot be cached" in record.message for record in caplog.records if record.levelname == "WARNING"] == [
        True
    ]


def test_what_jaxs_own_cache_gave_is_not_stored(cache, tmp_path):
    settings = {"jax_compilation_cache_dir": str(tmp_path / "jax"), "jax_persistent_cache_min_compile_time_secs": 0}
    usual = {name: getattr(jax.config, name) for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    try:
        was_compiled()
        next(cache.iterdir()).unlink()
        was_compiled()
    finally:
        apply(usual)
    assert list(cache.iterdir()) == []
