import functools
import gc
import os
from contextlib import nullcontext

import jax
import pytest

from intarsia import LLM
from tests.support import quick_compiler
from tests.support.buckets import one_bucket
from tests.support.skip_guard import SkipGuard

quick_compiler.switch_on()
jax.config.update("jax_num_cpu_devices", 4)  # for tensor parallelism
# torch's threads spin while they wait, which makes a tiny model ten times slower on busy cores.
os.environ["OMP_NUM_THREADS"] = "1"

# These run only if named, as `make gpu-report` and `make test-hub` do.
collect_ignore = ["device", "hub"]

SMALL = {
    "dtype": "float32",
    "max_num_batched_tokens": 16,
    "max_num_seqs": 4,
    "block_size": 4,
    "use_tqdm_on_load": False,
}
VISION = {"max_model_len": 400, "max_num_encoder_patches": 1, "encoder_cache_bytes": 100 * 48 * 4}
VISION_BY_FAMILY = {
    # Their rows are wider by the deepstack.
    "qwen3-vl": {"encoder_cache_bytes": 100 * 4 * 48 * 4},
    "qwen3-vl-moe": {"encoder_cache_bytes": 100 * 2 * 48 * 4},
    # An image must fit one step.
    "gemma4-large": {"max_num_batched_tokens": 80},
    "gemma4-unified": {"max_num_batched_tokens": 80},
}


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Empty for each run, unless INTARSIA_CACHE_DIR names one to reuse."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("INTARSIA_CACHE_DIR", str(shared / "programs"))


def pytest_addoption(parser):
    parser.addoption("--needs", action="append", default=[], help="A back end of which some test must run.")


def pytest_configure(config):
    config.pluginmanager.register(SkipGuard(config.getoption("needs")))


def pytest_collection_modifyitems(items):
    """Long files begin early, so that the workers end together."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_collection_finish():
    gc.freeze()  # or else each full collection walks all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("isolated") and os.environ.get("LOOPBACK_ALONE") != "1":
        pytest.fail("This needs namespaces of its own: run it with `make test-isolated`.")


@pytest.fixture
def fully_optimised(monkeypatch):
    """Compiles a test's programs as users' are. `make test` otherwise does without LLVM's optimiser."""
    quick_compiler.switch_off(monkeypatch)
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS", raising=False)
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(family):
        from tests.support import tiny  # here, since some tests also run where there is no torch

        return tiny.save_model(family, tmp_path_factory.mktemp(family))

    return save


@pytest.fixture(scope="session")
def reference_of(folder_of):
    from tests.support.reference import Reference

    return functools.cache(lambda family: Reference(folder_of(family)))


@pytest.fixture(scope="session")
def start(folder_of):
    """Starts a family's tiny model, or a folder, with small limits.

    Compiling is most of a test's time, so an engine has only its largest bucket unless `all_buckets` is set.
    """

    def start(model="llama", *, all_buckets=False, **options):
        folder = folder_of(model) if isinstance(model, str) else model
        with nullcontext() if all_buckets else one_bucket():
            return LLM(folder, **SMALL | options)

    return start


@pytest.fixture(scope="session")
def shared_llm(start):
    return start(all_buckets=True)


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    return shared_llm


@pytest.fixture(scope="session")
def reference(reference_of):
    return reference_of("llama")


@pytest.fixture(scope="session")
def vision_folder_of(tmp_path_factory):
    from tests.support import tiny_vision

    return functools.cache(lambda family: tiny_vision.save_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def vision_of(start, vision_folder_of):
    """A family's tiny vision model, running, and its reference."""
    from tests.support.tiny_vision import VisionReference

    @functools.cache
    def running(name):
        options = VISION | VISION_BY_FAMILY.get(name, {})
        return start(vision_folder_of(name), **options), VisionReference(vision_folder_of(name))

    return running


@pytest.fixture(scope="session")
def video_folder_of(tmp_path_factory):
    from tests.support import tiny_video

    return functools.cache(lambda family: tiny_video.save_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def video_of(start, video_folder_of):
    """A family's tiny video model, running, and its reference. Its encoder cache is smaller than most videos."""
    from tests.support.tiny_video import VideoReference

    @functools.cache
    def running(name):
        options = VISION | {"max_model_len": 700} | VISION_BY_FAMILY.get(name, {})
        return start(video_folder_of(name), **options), VideoReference(video_folder_of(name))

    return running


@pytest.fixture(scope="session")
def audio_folder_of(tmp_path_factory):
    from tests.support import tiny_audio

    return functools.cache(lambda family: tiny_audio.save_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def audio_of(start, audio_folder_of):
    """A family's tiny audio model, running, and its reference."""
    from tests.support.tiny_audio import reference_for

    return functools.cache(
        lambda name: (start(audio_folder_of(name), max_model_len=400), reference_for(name, audio_folder_of(name)))
    )
