"""Marks the matrices of a model that its checkpoint holds quantized. Layers that differ in this are not stacked.

An embedding, a router or a tower is not marked. If one is quantized, it is widened as it loads.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import replace

from intarsia.model.block import Block
from intarsia.model.blocks.quantized import Quantized
from intarsia.model.loading.tensor_names import our_name
from intarsia.model.loading.tensor_reader import TensorReader
from intarsia.model.params import CheckpointTensor, Role, params_in
from intarsia.model.quantization import Quantization
from intarsia.model.spec import ModelSpec
from intarsia.ops.quantization import Scheme

logger = logging.getLogger(__name__)

# This finds a tensor's scheme from its name in each expert, and its declaration.
_SchemeOf = Callable[[list[str], CheckpointTensor], Scheme | None]


def with_expected_schemes(spec: ModelSpec) -> ModelSpec:
    """Marks the quantized matrices, as far as the config tells."""
    if spec.quantization is None:
        return spec
    if spec.quantization.by_module:
        expected_of = _listed_modules(spec.quantization)
    else:
        expected_of = _all_but_skipped_modules(spec.quantization)

    def scheme_of(names: list[str], tensor: CheckpointTensor) -> Scheme | None:
        expected = expected_of(names[0].removesuffix(".weight"))
        return expected and replace(expected, group_size=min(expected.group_size, tensor.shape[1]))

    return _with_schemes(spec, scheme_of)


def _listed_modules(quantization: Quantization) -> Callable[[str], Scheme | None]:
    """Returns a function that finds a module's scheme in the config's list, which may name all experts at once."""
    listed = {_our_module(name): scheme for name, scheme in quantization.by_module}

    def expected_of(module: str) -> Scheme | None:
        while module and module not in listed:
            module, _, _ = module.rpartition(".")
        return listed.get(module)

    return expected_of


def _all_but_skipped_modules(quantization: Quantization) -> Callable[[str], Scheme | None]:
    """Returns a function that gives every module the config's scheme, except for the head and the skipped ones."""
    skipped = re.compile("|".join(map(_as_pattern, ("lm_head", *quantization.skipped))))
    return lambda module: None if skipped.search(module) else quantization.expected


def with_stored_schemes(spec: ModelSpec, tensors: TensorReader) -> ModelSpec:
    def scheme_of(names: list[str], tensor: CheckpointTensor) -> Scheme | None:
        schemes = set(map(tensors.scheme_of, names))
        if len(schemes) == 1:
            return schemes.pop()
        logger.warning("%s is not quantized alike in all experts, so it is widened in all.", names[0])
        return None

    if not spec.quantization:
        return spec
    return _with_schemes(spec, scheme_of)


def without_schemes(spec: ModelSpec) -> ModelSpec:
    """Removes the marks, so that every matrix is widened as it loads."""
    return _with_schemes(spec, lambda names, tensor: None)


def _with_schemes(spec: ModelSpec, scheme_of: _SchemeOf) -> ModelSpec:
    def marked(block: Block, prefix: str) -> Block:
        if isinstance(block, Quantized):
            block = block.block
        schemes = {}
        for param in params_in(block.params()):
            if param.role is not Role.MATRIX:
                continue
            for tensor in param.tensors:
                names = [prefix + tensor.name.format(expert) for expert in range(param.experts)]
                is_table = tensor.split is not None and tensor.split.uneven == "pad"
                if not is_table and (scheme := scheme_of(names, tensor)):
                    schemes[tensor.name] = scheme
        return Quantized(block, tuple(schemes.items())) if schemes else block

    layers = tuple(marked(block, spec.layers.prefix_of(index)) for index, block in enumerate(spec.layers.layers))
    [head] = spec.embedding.matrix_named(spec.head.tensor).tensors
    return replace(
        spec,
        before_layers=spec.before_layers and marked(spec.before_layers, ""),
        layers=replace(spec.layers, layers=layers),
        head=replace(spec.head, scheme=None if spec.head.is_tied else scheme_of([head.name], head)),
    )


def _as_pattern(skipped: str) -> str:
    if skipped.startswith("re:"):
        return f"^(?:{skipped.removeprefix('re:')})"
    return r"(?:^|\.)" + re.escape(_our_module(skipped)).replace(r"\*", ".*") + r"(?:\.|$)"


def _our_module(name: str) -> str:
    return our_name(name + ".").removesuffix(".")
