"""The native CPU kernel of ops/cpu/recurrent.h, called through `jax.ffi`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from intarsia.ops.cpu.build import Library
from intarsia.ops.recurrent.contract import RecurrentInputs, RecurrentKernel, StateRoutes
from intarsia.ops.recurrent.xla import XlaRecurrent


@dataclass(frozen=True)
class CpuRecurrent(RecurrentKernel):
    library: Library

    name = "cpu"

    def recur(self, inputs: RecurrentInputs, routes: StateRoutes, layer: Array, pool: Array) -> tuple[Array, Array]:
        if inputs.v.shape[2] % self.library.lanes:  # the kernel works on whole vectors
            return XlaRecurrent().recur(inputs, routes, layer, pool)
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (inputs.v, pool)]
        kernel = jax.ffi.ffi_call(self.library.target("recurrence"), results, input_output_aliases={5: 1})
        beta = jnp.zeros(0, jnp.float32) if inputs.beta is None else inputs.beta
        arrays = inputs.q, inputs.k, inputs.v, inputs.log_decay, beta
        out, pool = kernel(*arrays, pool, routes.query_starts, routes.reads, routes.writes, layer)
        return out, pool
