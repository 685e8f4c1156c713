"""Cuts an update of the weights into blocks, so that nobody holds a second copy of the model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from intarsia.model.loading import loader
from intarsia.model.loading.tensor_reader import TensorReader
from intarsia.model.loading.weight_formats import Formats
from intarsia.model.params import Param, Role, Tree, params_in
from intarsia.ops.matmul.kernel import XlaMatmul
from intarsia.ops.quantization import QuantizedBlock
from intarsia.serving.worker.served_model import ServedModel

# A fused weight has one section for each of its tensors. None keeps what is there.
Sections = list[np.ndarray | Array | None]


@dataclass(frozen=True)
class WriteBlock:
    tower: str | None  # None stands for the language model.
    param: int  # This is an index into the declared weights.
    place: int  # This is an index on a shard's layer axis.
    first_output: int
    by_shard: dict[int, Sections | QuantizedBlock]  # A whole expert has only one shard.
    names: list[str]  # These are the tensors' names in the checkpoint.

    @property
    def is_on_device(self) -> bool:
        """Returns True if any section is a JAX array."""
        return any(isinstance(section, Array) for section in jax.tree.leaves(self.by_shard))


@dataclass(frozen=True)
class ReplaceTower:
    """New weights for a user's encoder."""

    name: str
    weights: Any


@dataclass(frozen=True)
class Finish:
    """The last write of an update."""


Write = WriteBlock | ReplaceTower | Finish


class Declared(NamedTuple):
    """The weights of the language model, or of a built-in tower."""

    params: Tree
    formats: Formats
    shards: int


def declared_weights(model: ServedModel) -> dict[str | None, Declared]:
    declared: dict[str | None, Declared] = {None: Declared(model.spec.params(), model.formats, model.shards)}
    for tower in model.built_in_towers:
        declared[tower.name] = Declared(tower.modality.params(), tower.formats, shards=1)
    return declared


def holds_plain_matrices(model: ServedModel) -> bool:
    """Returns False if the host packs the matrices that a checkpoint has not quantized, into panels or into int8."""
    return isinstance(model.matmul, XlaMatmul) and not model.is_int8


def read_writes(model: ServedModel, read: TensorReader, is_given: Callable[[str], bool]) -> Iterator[WriteBlock]:
    """Yields the blocks of the given tensors. Raises ValueError at a tensor that does not fit."""
    for tower, (params, _, shards) in declared_weights(model).items():
        for index, param in enumerate(params_in(params)):
            for names, holders, place in param.places(shards):
                given = [name if is_given(name) else None for name in names]
                if not any(given):
                    continue
                for first_output, by_shard in _read_place(param, given, holders, shards, read):
                    yield WriteBlock(tower, index, place, first_output, by_shard, names)


def check_writes(model: ServedModel, writes: Iterator[WriteBlock]) -> set[str]:
    """Reads all the writes, and returns the names of their tensors. Raises ValueError unless they are finite."""
    params = {tower: params_in(declared.params) for tower, declared in declared_weights(model).items()}
    changed = set()
    for write in writes:
        is_matrix = params[write.tower][write.param].role in (Role.MATRIX, Role.TABLE)
        dtype = model.weight_dtype if is_matrix else np.dtype(np.float32)
        for block in write.by_shard.values():
            sections = [block.scales] * len(write.names) if isinstance(block, QuantizedBlock) else block
            for name, values in zip(write.names, sections, strict=True):
                if values is None:
                    continue
                if not _is_finite(values, dtype):
                    raise ValueError(f"{name} has NaN, infinity or a value too large for {dtype.name}.")
                changed.add(name)
    return changed


def _is_finite(values: np.ndarray | Array, dtype: np.dtype) -> bool:
    is_single = values.size == 1
    if isinstance(values, Array):
        values = jax.device_get(values if is_single else _largest_magnitude(values))
    with np.errstate(all="ignore"):
        held = values.astype(dtype, copy=False)
    # A single number may be a bound for clipping, which is infinite where there is none.
    return bool(~np.isnan(held).any() if is_single else np.isfinite(held).all())


@jax.jit
def _largest_magnitude(values: Array) -> Array:
    """Counts NaN as infinity, since a maximum over several devices may drop it."""
    return jnp.where(jnp.isnan(values), jnp.inf, jnp.abs(values)).max()


def _read_place(
    param: Param, names: list[str | None], holders: range, shards: int, read: TensorReader
) -> Iterator[tuple[int, dict[int, Sections | QuantizedBlock]]]:
    """Yields the index of each block's first output, and the block. `names` has None for the tensors that stay."""
    if param.scheme():
        yield 0, {shard: _read_quantized(param, names, shard, shards, read) for shard in holders}
        return

    def sections(shard: int, outputs: slice) -> Sections:
        return [
            loader.read_share(name, tensor, tensor.share(shard, shards)[outputs], read) if name else None
            for name, tensor in zip(names, param.tensors, strict=True)
        ]

    if not loader.comes_in_blocks(param):
        yield 0, {shard: sections(shard, slice(None)) for shard in holders}
        return
    for start in range(0, param.shape(shards)[0], loader.OUTPUTS_PER_BLOCK):
        yield start, {shard: sections(shard, slice(start, start + loader.OUTPUTS_PER_BLOCK)) for shard in holders}


def _read_quantized(
    param: Param, names: list[str | None], shard: int, shards: int, read: TensorReader
) -> QuantizedBlock:
    blocks = []
    for name, tensor in zip(names, param.tensors, strict=True):
        if name is None or read.scheme_of(name) != tensor.scheme:
            raise ValueError(
                f"The model holds {next(filter(None, names))} quantized, "
                "so it can be updated only from a folder that is quantized in the same way."
            )
        blocks.append(loader.read_quantized_share(name, tensor, shard, shards, read))
    return QuantizedBlock.join(blocks)
