"""Reads a PEFT adapter's files under the model's own names. Every tensor must find a use, or the adapter is refused."""

import hashlib
import math
import re
from collections.abc import Iterable, Set
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from intarsia.model.adapters import fused_experts
from intarsia.model.adapters.fused_experts import ExpertMatrix, FusedFactors
from intarsia.model.adapters.options import HOW_TO_MERGE, check_options, check_targets, targets_parameter
from intarsia.model.loading.tensor_names import find_name, our_name
from intarsia.model.loading.tensor_reader import ReadTensor, TensorReader
from intarsia.model.loading.weight_files import OpenTensor, check_float
from intarsia.model.params import CheckpointTensor

# peft wraps a model, and so do torch.compile, DDP, FSDP and activation checkpointing. Each shows in the names.
_AROUND_MODEL = re.compile(r"^(module\.|_orig_mod\.)*(base_model\.model\.)?|(_orig_mod|_\w+_wrapped_module)\.")
# A live model has the adapter's own name after these, which peft's files leave out.
_ADAPTER_NAME = re.compile(
    r"\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_delta)\.(?!weight|bias)[^.]+"
)
_AROUND_BASE = re.compile(r"\.(base_layer|original_module)\b")
_KEYS_OR_VALUES = re.compile(r"(?<=\.self_attn\.)[kv]_(proj|norm)(?=\.weight$)")
# These options change what the same tensors do.
_DIGESTED = (
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "modules_to_save",
    "ensure_weight_tying",
    "trainable_token_indices",
    "token_indices",
)
_FACTORS = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
# After a module's name, these begin the names of what peft has wrapped around it.
_WRAPPERS = re.compile(
    r"\.(lora_\w+|base_layer|original_module|modules_to_save|token_adapter|trainable_tokens_\w+)\b.*"
)


def without_wrappers(name: str) -> str:
    """Returns the name that a live tensor would have if nothing were wrapped around its model or its module."""
    return _AROUND_BASE.sub("", _AROUND_MODEL.sub("", name))


class LowRank(NamedTuple):
    a: Float[np.ndarray, "rank in"]
    b: Float[np.ndarray, "out rank"]  # This includes the adapter's scale.
    magnitude: Float[np.ndarray, " out"] | None  # DoRA gives each output's weights this length.

    def factors_for(self, weight: Float[np.ndarray, "out in"]) -> Float[np.ndarray, " out"]:
        """Returns the factor by which DoRA multiplies each output."""
        assert self.magnitude is not None
        lengths = np.linalg.norm(weight + self.b @ self.a, axis=1)
        return np.divide(self.magnitude, lengths, out=np.ones_like(lengths), where=lengths > 0)

    def merged_into(self, weight: Float[np.ndarray, "out in"]) -> Float[np.ndarray, "out in"]:
        merged = weight + self.b @ self.a
        return merged if self.magnitude is None else merged * self.factors_for(weight)[:, None]


class _Fused(NamedTuple):
    """Says where an adapter keeps one expert's factors, among those of all the layer's experts."""

    expert: ExpertMatrix
    names: tuple[str, str]  # These are A's and B's.
    stored_module: str
    parameter: str


class AdapterFiles(Protocol):
    """The source of an adapter's config and tensors: a `Checkpoint`, or what stands for one in memory."""

    def adapter_config(self) -> dict[str, Any]: ...

    def index_adapter(self) -> dict[str, OpenTensor]: ...


class StoredAdapter:
    def __init__(self, files: AdapterFiles) -> None:
        self.options = files.adapter_config()
        check_options(self.options)
        self._tensors = files.index_adapter()
        if not self._tensors:
            raise ValueError("It holds no tensor.")
        check_targets(self.options, {_module_of(name) for name in self._tensors if ".lora_" in name})
        self._stored_names = _by_our_names(self._tensors)
        self._owners = set(map(_owner_of, self._stored_names))
        self._unused = dict(self._stored_names)
        self._digests: dict[str, bytes] = {}
        # A layer's experts are read one after another, so the factors that they share are kept in between.
        self._last_fused: tuple[tuple[str, str], FusedFactors] | None = None

    def digest(self) -> bytes:
        """Hashes the tensors that have been taken, and the options that say how they apply."""
        options = [self.options.get(name) for name in _DIGESTED]
        return hashlib.sha256(repr((options, sorted(self._digests.items()))).encode()).digest()

    def changes(self, name: str) -> bool:
        """Returns True if the adapter holds anything for this tensor of the model. Nothing is read."""
        module = name.removesuffix(".weight")
        return find_name(name, self._owners) is not None or self._find_fused(module) is not None

    def rank_on_expert(self, module: str, experts: int, matrices: int) -> int:
        """Returns the rank on one expert's matrix, or 0. The rank of a parameter is divided among its `matrices`."""
        fused = self._find_fused(module)
        shape = self.shape_of(fused.names[0] if fused else f"{module}.{_FACTORS[0]}")
        if not shape:
            return 0
        return -(-shape[0] // (experts * matrices)) if fused else shape[0]

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        found = find_name(name, self._stored_names)
        return self._tensors[self._stored_names[found]]().shape if found else None

    def take(self, name: str, shape: tuple[int | None, ...] | None = None) -> np.ndarray | None:
        """Reads a tensor in float32, and marks it as used. Returns None if the adapter lacks it.

        In `shape`, None is an axis of any length.
        """
        found = find_name(name, self._stored_names)
        if found is None:
            return None
        stored_name = self._stored_names[found]
        self._unused.pop(found, None)
        tensor = self._tensors[stored_name]()
        check_float(stored_name, tensor)
        if shape and not _fits(tensor.shape, shape):
            raise ValueError(f"{stored_name} has the shape {tensor.shape}; this model's is {shape}.")
        values = tensor.read(()).astype(np.float32)
        if not np.isfinite(values).all():
            raise ValueError(f"Its weights are not finite, in {stored_name}.")
        self._digests[found] = hashlib.sha256(values.tobytes()).digest()
        return values

    def low_rank_of(self, name: str, tensor: CheckpointTensor, experts: int) -> LowRank | None:
        """Returns the LoRA of a declared tensor, or None. If it is an expert's, `experts` counts its layer's."""
        module = name.removesuffix(".weight")
        fused = self._find_fused(module)
        if fused is None:
            return self.low_rank(module, (tensor.shape[0], math.prod(tensor.shape[1:])))
        last = self._last_fused
        if last is None or last[0] != fused.names:
            last = self._last_fused = fused.names, self._read_fused(fused, tensor, experts)
        _, factors = last
        own_outputs, _ = fused.expert.outputs_in(fused.parameter, tensor.shape[0])
        return LowRank(factors.a[fused.expert.number], factors.b[fused.expert.number, own_outputs], None)

    def low_rank(self, module: str, shape: tuple[int, ...], of_embedding: bool = False) -> LowRank | None:
        """Returns the LoRA of a matrix of (outputs, inputs), or None. For an embedding, those are (hidden, vocab)."""
        names = [f"{module}.{factor}" for factor in (_EMBEDDING_FACTORS if of_embedding else _FACTORS)]
        found = [find_name(name, self._stored_names) for name in names]
        if not (found[0] and found[1]):
            return None
        a, b = (np.asarray(self.take(name)) for name in names)
        a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)  # A convolution's factors have more axes.
        stored_name = self._stored_names[found[0]]
        if a.shape[1] != shape[1] or b.shape != (shape[0], len(a)):
            raise ValueError(f"{stored_name} and its B are {a.shape} and {b.shape}; this model's is {shape}.")
        target = _module_of(stored_name)
        if targets_parameter(self.options, f"{target}.weight"):
            target += ".weight"
        scale = self._scale(target, rank=len(a))
        if not self.options.get("use_dora"):
            return LowRank(a, b * scale, None)
        magnitude = self.take(f"{module}.lora_magnitude_vector")
        if magnitude is None or magnitude.size != shape[0]:
            raise ValueError(f"It sets use_dora, but has no lora_magnitude_vector that fits {stored_name}.")
        return LowRank(a, b * scale, magnitude.ravel())

    def is_copied(self, module: str) -> bool:
        """Returns True if `modules_to_save` gave the module a copy of its own, which is tied to nothing."""
        endings = [our_name(f"{name}.") for name in self.options.get("modules_to_save") or ()]
        return any(f"{module}.".endswith(ending) for ending in endings)

    def token_ids(self, module: str) -> Int[np.ndarray, " tokens"]:
        """Returns the ids of the tokens whose rows were trained in an embedding or a head."""
        ids = self.options.get("trainable_token_indices") or self.options.get("token_indices") or []
        if isinstance(ids, dict):
            own = [own for name, own in ids.items() if f"{module}.".endswith(our_name(f"{name}."))]
            ids = own[0] if own else []
        if not all(isinstance(one, int) and one >= 0 for one in ids):
            raise ValueError(f"Its trainable_token_indices must be token ids, got {ids!r:.100}.")
        return np.array(ids, np.int64)

    def check_all_used(self, read: ReadTensor, served: Set[str]) -> None:
        """Refuses a tensor that has not been taken, unless it is idle or an unchanged copy of the model's own.

        `served` names the tensors that the engine runs, and `read` gives them.
        """
        aliases = served | {name.partition(".")[2] for name in served}  # A bare model's names lack the first word.
        for name, stored_name in list(self._unused.items()):
            if _is_idle(_owner_of(name), aliases, read):
                continue
            base_name = _AROUND_BASE.sub("", name)
            if base_name in served and self._equals_base(name, base_name, read):
                continue
            raise ValueError(f"It holds {stored_name}, which is not supported. {HOW_TO_MERGE}")

    def _find_fused(self, module: str) -> _Fused | None:
        expert = ExpertMatrix.of(module) if self.options.get("target_parameters") else None
        outer = expert and find_name(f"{expert.experts}.{_FACTORS[0]}", self._stored_names)
        if not (expert and outer):
            return None
        stored_module = _module_of(self._stored_names[outer])
        parameter = expert.parameter(self.options, stored_module)
        wrapper = expert.wrapper(self.options, stored_module)
        a, b = (find_name(f"{wrapper}.{factor}", self._stored_names) for factor in _FACTORS)
        return _Fused(expert, (a, b), stored_module, parameter) if parameter and a and b else None

    def _read_fused(self, fused: _Fused, tensor: CheckpointTensor, experts: int) -> FusedFactors:
        _, outputs = fused.expert.outputs_in(fused.parameter, tensor.shape[0])
        shape = outputs, tensor.shape[1]
        a, b = (np.asarray(self.take(name, (None, None))) for name in fused.names)
        rank, rest = divmod(len(a), experts)
        if rest or not rank or len(a) != b.shape[1] or (len(b), a.shape[1]) not in (shape, shape[::-1]):
            raise ValueError(
                f"{self._stored_names[fused.names[0]]} and its B are {a.shape} and {b.shape}; "
                f"this model's {fused.parameter} is {(experts, *shape)}."
            )
        scale = self._scale(f"{fused.stored_module}.{fused.parameter}", rank)
        factors = fused_experts.by_expert(a, b * scale, experts)
        may_be_swapped = fused_experts.is_from_before_upright(self.options) and not tensor.transposed
        return fused_experts.upright(factors, shape, may_be_swapped)

    def _equals_base(self, name: str, base_name: str, read: ReadTensor) -> bool:
        saved = np.asarray(self.take(name))
        return np.array_equal(saved, read(base_name, saved.shape, (slice(None),) * saved.ndim).astype(np.float32))

    def _scale(self, module: str, rank: int) -> float:
        alpha = self.options.get("lora_alpha", 8)
        for pattern, own_alpha in (self.options.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = own_alpha
                break
        return alpha / (rank**0.5 if self.options.get("use_rslora") else rank)


def _by_our_names(stored_names: Iterable[str]) -> dict[str, str]:
    """Maps the name that peft's own files would give each tensor, in our spelling, to the name that it has."""
    names: dict[str, str] = {}
    for stored_name in stored_names:
        name = _ADAPTER_NAME.sub(r".\1", _AROUND_MODEL.sub("", stored_name))
        name = our_name(name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector"))
        if name in names:
            raise ValueError(f"It holds both {names[name]} and {stored_name}. Save one adapter alone.")
        names[name] = stored_name
    # A module's trained copy takes its place. peft may save a table under both names.
    copies = {name.replace(".modules_to_save.", "."): names[name] for name in names if ".modules_to_save." in name}
    return {name: stored_name for name, stored_name in names.items() if ".modules_to_save." not in name} | copies


def _module_of(stored_name: str) -> str:
    """Returns the name of a tensor's module, as the config's patterns know it."""
    return _WRAPPERS.sub("", _AROUND_MODEL.sub("", stored_name))


def _owner_of(name: str) -> str:
    """Returns the name of the model's tensor that an adapter's tensor changes."""
    return _WRAPPERS.sub(".weight", name)


def _is_idle(name: str, served: Set[str], read: ReadTensor) -> bool:
    """Returns True for a tensor that the model may have, and that this engine does not use."""
    if name in served:
        return False
    # A layer that shares another's keys and values has matrices for them in some checkpoints, and none in others.
    if _KEYS_OR_VALUES.sub("q_proj", name) in served:
        return True
    return isinstance(read, TensorReader) and find_name(name, read.names) is not None


def _fits(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    return len(shape) == len(expected) and all(want in (None, size) for size, want in zip(shape, expected, strict=True))
