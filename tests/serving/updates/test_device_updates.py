"""Tests updates whose JAX arrays reach an engine's plain weights without passing through the host."""

import asyncio
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from intarsia import InputError
from intarsia.compile_cache import events
from intarsia.serving.inputs.tensors.on_device import DeviceTensor
from intarsia.serving.worker import offload
from tests.serving.updates.test_updates import IDS, K_PROJ, NORM, assert_serves, retrained
from tests.support import tiny
from tests.support.reference import greedy
from tests.support.serving import as_async, slowed, wait_for

PLAIN = {"attention_backend": "xla", "tensor_parallel_size": 2}


def state_of(reference):
    return {name: tensor.numpy() for name, tensor in reference.model.state_dict().items()}


def on_trainers_devices(arrays, axis_type=AxisType.Auto):
    """Shards each array's last axis over two devices that the engine does not use. Returns the mesh too."""
    mesh = Mesh(jax.devices()[2:], ("fsdp",), axis_types=(axis_type,))

    def place(array):
        last = None if array.shape[-1] % 2 else "fsdp"
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*[None] * (array.ndim - 1), last)))

    return mesh, {name: place(array) for name, array in arrays.items()}


@contextmanager
def only_single_numbers_reach_the_host():
    """Watches each way in which NumPy gets at a JAX array. On a CPU, JAX's own transfer guard sees none of them."""
    sizes = []

    def watched(function):
        def call(array, *rest, **options):
            sizes.extend(leaf.size for leaf in jax.tree.leaves(array) if isinstance(leaf, jax.Array))
            return function(array, *rest, **options)

        return call

    kind = type(jnp.zeros(()))
    with pytest.MonkeyPatch.context() as patch:
        for owner, names in (
            (np, ("array", "asarray", "asanyarray", "concatenate", "pad", "array_equal", "isfinite")),
            (jax, ("device_get",)),
            (kind, ("__array__", "__dlpack__", "unsafe_buffer_pointer")),
        ):
            for name in names:
                patch.setattr(owner, name, watched(getattr(owner, name)))
        yield
    assert set(sizes) == {1}


def held_bits(llm):
    leaves = jax.tree.leaves(llm._service.engine.core.device.resident.backbone_weights)
    return [np.stack([offload.fetched(shard.data) for shard in leaf.addressable_shards]) for leaf in leaves]


@pytest.fixture(scope="module")
def running(start):
    return start(**PLAIN)


@pytest.fixture
def engine(running, folder_of):
    running.update_weights(folder_of("llama"))
    return running


@pytest.mark.parametrize("axis_type", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)])
def test_a_sharded_model_goes_from_device_to_device_and_compiles_once(engine, folder_of, axis_type):
    for seed in (1, 2):
        new = retrained(folder_of("llama"), seed)
        mesh, arrays = on_trainers_devices(state_of(new), axis_type)
        before = events.compilations()
        with jax.set_mesh(mesh), only_single_numbers_reach_the_host():
            engine.update_weights(arrays)
        for array in arrays.values():
            array.delete()  # A training step does this, and the engine must share nothing with the arrays.
        assert_serves(engine, new)
    assert events.compilations() == before


def test_one_weight_may_mix_jax_and_numpy_arrays_and_keep_a_section(engine, folder_of):
    new = retrained(folder_of("llama"))
    state = state_of(new)
    engine.update_weights({K_PROJ: state.pop(K_PROJ)})
    for name in state:
        if ".layers.1." in name and "v_proj" not in name:
            state[name] = jnp.asarray(state[name])
    engine.update_weights(state)
    assert_serves(engine, new)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.where(np.arange(48) == 40, np.nan, 1), "model.norm.weight has NaN"),
        (np.where(np.arange(48) == 40, -np.inf, 1), "model.norm.weight has NaN, infinity"),
        (np.ones(46), r"has the shape \(46,\)"),
        (np.ones(48, np.int32), "is int32"),
    ],
)
def test_a_bad_array_changes_nothing(engine, reference, values, message):
    _, arrays = on_trainers_devices({"model.embed_tokens.weight": np.zeros((tiny.VOCAB, 48)), NORM: values})
    with pytest.raises(InputError, match=message):
        engine.update_weights(arrays)
    assert_serves(engine, reference)


def test_an_array_that_is_donated_before_the_write_is_refused(engine, reference):
    arrays = {NORM: jnp.zeros(48)}
    served = as_async(engine)

    async def main():
        long = served.generate(IDS, greedy(200), "long")
        await anext(long)
        update = asyncio.create_task(served.update_weights(arrays))
        await asyncio.to_thread(wait_for, lambda: engine._service.engine.core.reasons_to_hold)
        arrays[NORM].delete()
        await long.aclose()
        with pytest.raises(InputError, match="have changed since they were checked"):
            await update

    with slowed(engine):
        asyncio.run(main())
    with pytest.raises(InputError, match="model.norm.weight has been deleted"):
        engine.update_weights(arrays)
    assert_serves(engine, reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "bfloat16", "tensor_parallel_size": 4}),
        ("gpt2", {"dtype": "float16"}),
        ("qwen3.5-moe", {}),
        ("qwen3.5-moe", {"enable_expert_parallel": True}),
        ("gpt-oss", {"dtype": "bfloat16", "tensor_parallel_size": 1}),
    ],
)
def test_the_devices_write_the_bits_that_the_host_does(start, folder_of, family, options):
    llm = start(family, num_gpu_blocks_override=20, max_model_len=64, **PLAIN | options)
    state = state_of(retrained(folder_of(family)))
    llm.update_weights(state)
    expected = held_bits(llm)
    llm.update_weights(folder_of(family))
    assert not any(map(np.array_equal, held_bits(llm), expected))
    _, arrays = on_trainers_devices(state)
    with only_single_numbers_reach_the_host():
        llm.update_weights(arrays)
    assert all(map(np.array_equal, held_bits(llm), expected))


@pytest.mark.slow
def test_16_bits_refuse_what_is_too_large_and_report_what_rounds_away(start, reference, caplog):
    llm = start(attention_backend="xla", dtype="float16")
    state = state_of(reference)
    with pytest.raises(InputError, match="too large for float16"):
        llm.update_weights({K_PROJ: jnp.asarray(state[K_PROJ]).at[3, 5].set(-70_000)})
    warned = []
    for factor in (1.000001, 1.1):
        caplog.clear()
        llm.update_weights(on_trainers_devices({name: array * factor for name, array in state.items()})[1])
        warned.append("round away in float16" in caplog.text)
    assert warned == [True, False]


@pytest.mark.slow
def test_packed_weights_take_rearranged_arrays_through_the_host(start, folder_of):
    llm = start()
    new = retrained(folder_of("llama"))
    _, arrays = on_trainers_devices({name: array.T for name, array in state_of(new).items()})
    llm.update_weights({name: DeviceTensor(array, jnp.transpose) for name, array in arrays.items()})
    assert_serves(llm, new)
