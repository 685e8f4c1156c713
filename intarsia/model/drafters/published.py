"""Reads the configs of heads that are published by themselves, in their authors' layout or in speculators'."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from intarsia.model.blocks.norm import UnitNorm
from intarsia.model.blocks.vocabulary import Embedding, Head
from intarsia.model.config.hf_config import load_auto_config
from intarsia.model.drafters.vocabulary import OWN_EMBEDDING, OWN_HEAD, DraftVocabulary
from intarsia.model.spec import ModelSpec

_LAYER_TYPES = ("llama", "qwen3")


class PublishedHead(NamedTuple):
    options: Mapping[str, Any]  # These are the config's own keys, with those of any section for the method.
    of_layers: Mapping[str, Any]  # These are the keys that describe a layer.
    tensors: Container[str]  # These are the optional tensors that its files have.

    @classmethod
    def of(cls, config: Mapping[str, Any], section: str, tensors: Container[str]) -> "PublishedHead":
        options = {
            key: value for key, value in (dict(config) | (config.get(section) or {})).items() if value is not None
        }
        return cls(options, config.get("transformer_layer_config") or config, tensors)

    @property
    def is_of_speculators(self) -> bool:
        return "speculators_model_type" in self.options

    @property
    def usual_drafts(self) -> int | None:
        methods = self.options.get("speculators_config", {}).get("proposal_methods") or [{}]
        return methods[0].get("speculative_tokens")

    def layer_config(self, **changes: Any) -> Any:
        """Returns the layers' config as transformers reads it."""
        if (model_type := self.of_layers.get("model_type")) not in _LAYER_TYPES:
            raise ValueError(
                f"its layers have the model_type {model_type!r}; expected one of {', '.join(_LAYER_TYPES)}"
            )
        return load_auto_config({key: value for key, value in self.of_layers.items() if key != "auto_map"} | changes)

    def vocabulary(self, hidden_size: int, target: ModelSpec) -> DraftVocabulary:
        target_size = target.embedding.vocab_size
        own: dict[str, Any] = {}
        if OWN_EMBEDDING in self.tensors or hidden_size != target.hidden_size:
            size = self.of_layers.get("vocab_size", target_size)
            own |= {"embedding": Embedding(size, hidden_size), "maps_rows": hidden_size != target.hidden_size}
        size = self.options.get("draft_vocab_size", target_size)
        if OWN_HEAD in self.tensors or size < target_size or hidden_size != target.hidden_size:
            head = Embedding(size, hidden_size, OWN_HEAD)
            own |= {"head": head, "finish": Head(UnitNorm(0.0), is_tied=False), "has_offsets": size < target_size}
        return DraftVocabulary.of(target, **own)


def checked_taps(layers: Sequence[int], target: ModelSpec) -> tuple[int, ...]:
    count = len(target.layers.layers)
    if not all(0 <= layer <= count for layer in layers):
        raise ValueError(f"it reads the inputs of the layers {list(layers)}, and the model has {count} layers")
    return tuple(layers)
