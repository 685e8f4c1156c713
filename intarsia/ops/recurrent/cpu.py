"""Calls the native CPU kernels of ops/cpu/recurrent.h and convolution.h through `jax.ffi`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from intarsia.ops.cpu.library import Library
from intarsia.ops.recurrent.contract import RecurrentInputs, StateRoutes
from intarsia.ops.recurrent.kernel import RecurrentKernel


@dataclass(frozen=True)
class CpuRecurrent(RecurrentKernel):
    library: Library

    name = "cpu"

    def recur(self, inputs: RecurrentInputs, routes: StateRoutes, layer: Array, pool: Array) -> tuple[Array, Array]:
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (inputs.v, pool)]
        kernel = jax.ffi.ffi_call(self.library.target("recurrence"), results, input_output_aliases={5: 1})
        beta = jnp.zeros(0, jnp.float32) if inputs.beta is None else inputs.beta
        arrays = inputs.q, inputs.k, inputs.v, inputs.log_decay, beta
        out, pool = kernel(*arrays, pool, routes.query_starts, routes.reads, routes.writes, layer)
        return out, pool

    def convolve(
        self, x: Array, filters: Array, routes: StateRoutes, max_writes: int, layer: Array, pool: Array
    ) -> tuple[Array, Array]:
        results = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in (x, pool)]
        kernel = jax.ffi.ffi_call(self.library.target("convolution"), results, input_output_aliases={2: 1})
        out, pool = kernel(x, filters, pool, routes.query_starts, routes.reads, routes.writes, layer)
        return out, pool
