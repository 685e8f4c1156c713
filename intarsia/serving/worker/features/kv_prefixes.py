"""Writes one page of all layers' keys and values into the cache, or reads one, whatever the back end's layout."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Float, Int

from intarsia.compile_cache.programs import Program
from intarsia.model.cache_layout import KVShape
from intarsia.model.sharding import REPLICATED, SHARDED, join_shards, shard_index
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.dtypes import narrowed
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import Call
from intarsia.serving.worker.feature import DeviceFeature, Handler
from intarsia.serving.worker.programs.records import ints
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.state import BackboneState, Resident

Page = Float[Array, "page_size 2 layers kv_heads head_dim"]


class PageAccess(NamedTuple):
    """Says where the cache holds each layer's part of a page."""

    kernel: AttentionKernel
    shards: int
    kv_heads: int  # This counts those of all shards.
    shape: KVShape
    groups: tuple[int, ...]
    places: tuple[int, ...]

    def locate(self, pages: Int[Array, " kv_groups"]) -> tuple[np.ndarray, Array]:
        return np.array(self.places), pages[np.array(self.groups)]

    def unpack(self, by_layer: Array) -> Page:
        return jnp.stack(self.kernel.unpack(by_layer, *self.shape)).transpose(2, 0, 1, 3, 4)


@dataclass(frozen=True)
class KVPrefixes(DeviceFeature):
    name = "kv_prefixes"
    model: ServedModel = field(repr=False)

    def programs(self, limits: Limits, state: BackboneState) -> Iterator[Program]:
        shape = self._shape
        cache = state.caches[shape]
        layout = self.model.cache_layout
        layers = range(limits.layers)
        access = PageAccess(
            self.model.attention,
            self.model.shards,
            limits.prefix_shape[1],
            shape,
            tuple(layout.group_of[layer] for layer in layers),
            tuple(layout.place_of[layer] for layer in layers),
        )
        pages = ints(limits.kv_groups)
        yield Program("read_page", read_page, (access,), (cache, pages), inputs=(SHARDED, REPLICATED))
        yield Program(
            "write_page",
            write_page,
            static=(access,),
            arguments=(cache, pages, _page_spec(limits)),
            donated=(0,),
            inputs=(SHARDED, REPLICATED, REPLICATED),
            outputs=SHARDED,
        )

    def handlers(self) -> dict[str, Handler]:
        return {"write_page": partial(_write, self._shape), "read_page": partial(_start_reading, self._shape)}

    def warm_up_calls(self, limits: Limits) -> Iterator[Call]:
        spec = _page_spec(limits)
        yield Call("write_page", (np.arange(limits.kv_groups, dtype=np.int32), np.zeros(spec.shape, spec.dtype)))

    @property
    def _shape(self) -> KVShape:
        return self.model.cache_layout.shape_of[0]


def write_page(access: PageAccess, cache: Array, pages: Int[Array, " kv_groups"], page: Page) -> Array:
    own_heads, _ = access.shape
    first_head = shard_index(access.shards) * access.kv_heads // access.shards
    own = lax.dynamic_slice_in_dim(page, first_head, own_heads, axis=3).astype(jnp.float32)
    # Unpacking only moves numbers and drops padding, so its transpose packs them.
    pack = jax.linear_transpose(access.unpack, Spec((len(access.places), *cache.shape[2:]), np.float32))
    [packed] = pack(own)
    return cache.at[access.locate(pages)].set(narrowed(packed, access.kernel.cache_dtype).view(cache.dtype))


def read_page(access: PageAccess, cache: Array, pages: Int[Array, " kv_groups"]) -> Page:
    own = access.unpack(cache[access.locate(pages)].view(access.kernel.cache_dtype).astype(jnp.float32))
    of_all_shards = join_shards(own.swapaxes(3, 4), access.shards).swapaxes(3, 4)
    copies = of_all_shards.shape[3] // access.kv_heads
    return of_all_shards[:, :, :, ::copies]


def _page_spec(limits: Limits) -> Spec:
    return Spec((limits.page_size, 2, *limits.prefix_shape), limits.activation_dtype)


def _write(shape: KVShape, resident: Resident, pages: Int[np.ndarray, " kv_groups"], page: np.ndarray) -> None:
    caches = resident.backbone.caches
    cache = resident.programs["write_page"](caches[shape], pages, page)
    resident.backbone = replace(resident.backbone, caches=caches | {shape: cache})


def _start_reading(
    shape: KVShape, resident: Resident, pages: Int[np.ndarray, " kv_groups"]
) -> Callable[[], np.ndarray]:
    page = resident.programs["read_page"](resident.backbone.caches[shape], pages)
    return lambda: np.asarray(page)
