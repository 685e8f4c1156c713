"""The way in which accelerators are given their weights and their updates, run on virtual CPU devices."""

import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from intarsia.compile_cache import events
from intarsia.model.loading import array_builders, loader
from intarsia.model.loading.dummy import DummyReader
from intarsia.model.loading.weight_formats import Formats
from intarsia.model.params import CheckpointTensor, Param, Role, Split
from intarsia.model.sharding import REPLICATED, SHARDED, replicated
from intarsia.ops.matmul.kernel import XlaMatmul
from intarsia.serving.worker import offload, weight_writer
from intarsia.serving.worker.weight_writes import ReplaceTower
from tests.support.backends import cpu_mesh

LAYERS, EXPERTS, OUTPUTS, INPUTS = 3, 8, 16, 6
STACK = np.random.default_rng(0).normal(size=(LAYERS, EXPERTS, OUTPUTS, INPUTS)).astype(np.float32)
FLOAT32 = Formats(XlaMatmul(on_cpu=False), np.dtype("float32"))
INT8 = Formats(XlaMatmul(on_cpu=False), np.dtype("float32"), int8=True)


@pytest.fixture(autouse=True)
def as_on_accelerators(monkeypatch):
    monkeypatch.setattr(loader, "_is_accelerator", lambda _: True)


@pytest.fixture
def no_copies_between_devices():
    """The setting is the process's, since a context manager would not reach the loader's threads."""
    jax.config.update("jax_transfer_guard_device_to_device", "disallow_explicit")
    yield
    jax.config.update("jax_transfer_guard_device_to_device", None)


def experts(layers=range(LAYERS)):
    tensor = CheckpointTensor("{}", (OUTPUTS, INPUTS), Split(OUTPUTS))
    return Param((tensor,), Role.MATRIX, tuple(f"{layer}." for layer in layers), EXPERTS)


def read(name, shape, index):
    return STACK[*map(int, name.split("."))][index]


@pytest.mark.parametrize("partition", [SHARDED, REPLICATED], ids=["sharded", "as a tower"])
@pytest.mark.parametrize("reader", [read, DummyReader(experts())], ids=["read", "dummy"])
def test_no_array_passes_through_another_device(no_copies_between_devices, reader, partition):
    weights = loader.load_weights(experts(), reader, INT8, cpu_mesh(2), partition)
    for array in jax.tree.leaves(weights):
        assert [shard.data.device for shard in array.addressable_shards] == jax.devices()[:2]


@pytest.mark.parametrize(("experts_that_fit", "sent"), [(1000, [24]), (10, [10, 10, 4])])
def test_experts_are_sent_together_up_to_a_size(monkeypatch, experts_that_fit, sent):
    monkeypatch.setattr(array_builders, "_TRANSFER_BYTES", experts_that_fit * STACK[0, 0].nbytes // 2)
    transfers = {device: [] for device in jax.devices()[:2]}
    insert = array_builders._insert

    def watched(whole, block, at):
        transfers[whole.device].append(len(block))
        return insert(whole, block, at)

    monkeypatch.setattr(array_builders, "_insert", watched)
    weight = loader.load_weights(experts(), read, FLOAT32, cpu_mesh(2))
    assert list(transfers.values()) == [sent, sent]
    for shard, expected in zip(weight.addressable_shards, np.split(STACK, 2, axis=2), strict=True):
        np.testing.assert_array_equal(shard.data, expected.reshape(-1, OUTPUTS // 2, INPUTS))


def test_all_memory_is_taken_before_the_first_read_and_filled_in_place():
    allocated = set()

    def note_arrays():
        allocated.update(one.unsafe_buffer_pointer() for one in jax.live_arrays() if len(one.devices()) == 1)

    def read_later(*arguments):
        assert allocated
        return read(*arguments)

    weights = loader.load_weights([experts([0]), experts()], read_later, INT8, cpu_mesh(2), on_allocated=note_arrays)
    shards = [shard.data for array in jax.tree.leaves(weights) for shard in array.addressable_shards]
    assert len(shards) == 8 and {shard.unsafe_buffer_pointer() for shard in shards} <= allocated


def test_unrolled_layers_share_their_programs():
    loader.load_weights(experts([0]), read, FLOAT32, cpu_mesh(2))
    before = events.compilations()
    loader.load_weights([experts([layer]) for layer in range(LAYERS)], read, FLOAT32, cpu_mesh(2))
    assert events.compilations() == before


def test_the_devices_read_side_by_side():
    together = threading.Barrier(2, timeout=60)

    def read_together(*arguments):
        together.wait()
        return read(*arguments)

    weight = loader.load_weights(experts(), read_together, FLOAT32, cpu_mesh(2))
    assert np.abs(np.asarray(weight)).sum(dtype=np.float64) == pytest.approx(np.abs(STACK).sum(dtype=np.float64))


@pytest.mark.parametrize("failing_shard", [0, 1])
def test_one_threads_error_ends_the_load(failing_shard):
    layers_read = set()

    def read_damaged(name, shape, index):
        layers_read.add(name.split(".")[0])
        if name == "1.3" and index[0].start == failing_shard * OUTPUTS // 2:
            raise ValueError("damaged")
        return read(name, shape, index)

    with pytest.raises(ValueError, match="damaged"):
        loader.load_weights([experts([layer]) for layer in range(LAYERS)], read_damaged, FLOAT32, cpu_mesh(2))
    assert layers_read == {"0", "1"}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("intarsia-weights")]


def test_an_update_leaves_no_copy_on_the_host(monkeypatch):
    """A CPU copies int4 to fetch it, as an accelerator does every type."""
    monkeypatch.setattr(offload, "is_in_host_memory", lambda device: False)
    weight = replicated(np.ones(2**26, jnp.int4), cpu_mesh(1)).block_until_ready()
    gc.collect()
    before = psutil.Process().memory_info().rss
    assert weight_writer._writable(weight.addressable_shards[0].data)[-1] == 1
    gc.collect()
    assert psutil.Process().memory_info().rss - before < weight.size / 2


def test_an_encoders_old_weights_are_freed_before_its_new_ones_arrive(monkeypatch):
    monkeypatch.setattr(offload, "is_in_host_memory", lambda device: False)
    mesh = cpu_mesh(2)
    old = replicated({"kernel": STACK, "key": jax.random.key(0)}, mesh)
    writer = weight_writer.WeightWriter(None, replicated(STACK[0], mesh), {"own": old})

    def once_freed(tree, mesh):
        assert all(array.is_deleted() for array in old.values())
        return replicated(tree, mesh)

    monkeypatch.setattr(weight_writer, "replicated", once_freed)
    writer.write(ReplaceTower("own", {"kernel": -STACK, "key": jax.random.key(1)}))
    np.testing.assert_array_equal(writer.towers["own"]["kernel"], -STACK)
