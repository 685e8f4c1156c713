"""Defines how a block declares a weight: the checkpoint tensors that it is made of, how it is sharded, and its role.

Shapes, sharding, int8, LoRA, `convert` and dummy weights all follow from these declarations.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import jax

from intarsia.ops.quantization import Scheme

# A tree is nested dicts, lists and projections. Its leaves are `Param`s, or the weights that were loaded for them.
Tree = Any


class Role(Enum):
    MATRIX = auto()  # This matrix may be quantized.
    TABLE = auto()  # This matrix, such as learned positions, is never quantized.
    ROUTER = auto()  # This matrix stays in float32.
    BY_HEAD = auto()  # This matrix stays a plain array, since each head multiplies by its own part.
    FILTERS = auto()  # These convolve each channel by itself.
    NORM = auto()  # This is a norm's scale.
    VECTOR = auto()  # This is any other vector, such as a bias.
    ORDER = auto()  # A quantized matrix takes its inputs in this order.


@dataclass(frozen=True)
class Split:
    """An axis that tensor parallelism divides: `count` units, such as heads, of `width` elements each."""

    count: int
    width: int = 1
    # If the shards do not divide the count, this refuses, gives several shards a copy of one unit, or pads the last.
    uneven: Literal["refuse", "copy", "pad"] = "refuse"

    @property
    def length(self) -> int:
        return self.count * self.width

    def undivided(self) -> "Split":
        """Returns the same axis as a single unit, of which every shard holds all."""
        return Split(1, self.length, uneven="copy")

    def allows(self, shards: int) -> bool:
        if self.uneven == "copy" and shards % self.count == 0:
            return True
        return self.uneven == "pad" or self.count % shards == 0

    def units_per_shard(self, shards: int) -> int:
        return -(-self.count // shards)

    def share(self, shard: int, shards: int) -> range:
        """Returns the elements that one shard holds. With padding, they may reach past the end."""
        copies = max(shards // self.count, 1) if self.uneven == "copy" else 1
        size = self.units_per_shard(shards) * self.width
        start = shard // copies * size
        return range(start, start + size)


@dataclass(frozen=True)
class CheckpointTensor:
    """A stored tensor, or the section of one that begins at `offset`. A matrix's shape is (outputs, inputs)."""

    name: str
    shape: tuple[int, ...]
    split: Split | None = None  # With None, every shard holds all of the tensor.
    axis: int = 0
    offset: int = 0
    transposed: bool = False  # If True, the checkpoint has the axes in the other order.
    scheme: Scheme | None = None  # This is set if the checkpoint holds the tensor quantized.

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    def share(self, shard: int, shards: int) -> range:
        """Returns what one shard holds along `axis`."""
        if self.split is None:
            return range(self.shape[self.axis])
        share = self.split.share(shard, shards)
        return range(self.offset + share.start, self.offset + share.stop)

    def shard_shape(self, shards: int) -> tuple[int, ...]:
        shape = list(self.shape)
        shape[self.axis] = len(self.share(0, shards))
        return tuple(shape)


class Place(NamedTuple):
    """One layer of a weight, or one expert of one layer."""

    names: list[str]  # These are its tensors' names in the checkpoint.
    shards: range  # These shards hold it, or a share of it.
    row: int  # This is its index on their layer axis.


@dataclass(frozen=True)
class Param:
    """One weight. A shard joins its shares of the tensors along their first axis, as q, k and v are fused."""

    tensors: tuple[CheckpointTensor, ...]
    role: Role
    # The stack sets these to what goes before the names in each layer. The weight then has a leading layer axis.
    layer_prefixes: tuple[str, ...] = ()
    # Each layer has this many, of which a token uses `top_k`. They lie end to end on the layer axis.
    experts: int = 1
    top_k: int = 1
    # Under expert parallelism the shards divide the experts among them, and not each expert's tensors.
    has_whole_experts: bool = False

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], role: Role, **how: Any) -> "Param":
        """Declares a weight that is made of one tensor. `how` has that tensor's other fields."""
        return cls((CheckpointTensor(name, shape, **how),), role)

    def shape(self, shards: int = 1) -> tuple[int, ...]:
        """Returns the shape of one layer, or of one expert, on one shard. A convolution's kernel becomes a matrix."""
        shapes = [tensor.shard_shape(shards) for tensor in self.tensors]
        outputs = sum(shape[0] for shape in shapes)
        if len(shapes[0]) == 1:
            return (outputs,)
        return outputs, math.prod(shapes[0][1:])

    def scheme(self, shards: int = 1) -> Scheme | None:
        """Returns the scheme of one shard's weight, which all its tensors have in common."""
        scheme = self.tensors[0].scheme
        return scheme and scheme.for_inputs(self.shape(shards)[1])

    def shard_experts(self, shards: int) -> int:
        """Counts the experts of one layer that a shard holds, whole or in part."""
        return self.experts // shards if self.has_whole_experts else self.experts

    def size(self, shards: int = 1) -> int:
        """Counts the elements on one shard, over all layers and its experts."""
        return math.prod(self.shape(shards)) * max(len(self.layer_prefixes), 1) * self.shard_experts(shards)

    def places(self, shards: int) -> Iterator[Place]:
        """Yields each expert of each layer, in order."""
        count = self.shard_experts(shards)
        for layer, prefix in enumerate(self.layer_prefixes or ("",)):
            for expert in range(self.experts):
                names = [prefix + tensor.name.format(expert) for tensor in self.tensors]
                owner, number = divmod(expert, count)
                holders = range(owner, owner + 1) if self.has_whole_experts else range(shards)
                yield Place(names, holders, layer * count + number)

    def names(self, shard: int = 0, shards: int = 1) -> Iterator[list[str]]:
        """Yields the tensors' full names, for each place on one shard's layer axis."""
        return (place.names for place in self.places(shards) if shard in place.shards)

    def named_tensors(self) -> Iterator[tuple[str, CheckpointTensor]]:
        for names in self.names():
            yield from zip(names, self.tensors, strict=True)


def sections(name: str, splits: Sequence[Split], other_axes: tuple[int, ...] = ()) -> tuple[CheckpointTensor, ...]:
    """Declares the sections of a stored tensor that holds several things end to end on its first axis.

    Each section is sharded alone.
    """
    shape = sum(split.length for split in splits), *other_axes
    offsets = accumulate((split.length for split in splits), initial=0)
    return tuple(CheckpointTensor(name, shape, split, offset=at) for split, at in zip(splits, offsets, strict=False))


def params_in(tree: Tree) -> list[Param]:
    return jax.tree.leaves(tree)


def valid_shard_counts(tree: Tree) -> list[int]:
    """Returns the tensor-parallel sizes that every weight can be split into."""
    splits = {tensor.split for param in params_in(tree) for tensor in param.tensors if tensor.split}
    splits |= {Split(param.experts) for param in params_in(tree) if param.has_whole_experts}
    most = min((split.count for split in splits if split.uneven == "refuse"), default=1)
    return [shards for shards in range(1, most + 1) if all(split.allows(shards) for split in splits)]


def activation_width(tree: Tree, shards: int = 1) -> int:
    """Returns a generous bound on the elements that are live for each token while these weights are applied."""
    matrices = [param for param in params_in(tree) if param.role is Role.MATRIX]
    widest_output = max((param.top_k * param.shape(shards)[0] for param in matrices), default=0)
    residual_width = max((min(param.shape(shards)) for param in matrices), default=0)
    return 2 * widest_output + 12 * residual_width
