"""A real model's shape, whole or cut short."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_report.run import ROOT
from intarsia.formats.json_file import read_json
from intarsia.model.params import valid_shard_counts
from intarsia.serving.worker.startup.model_facts import read_facts

SHAPES = ROOT / "configs/shapes"
_BY_LAYER = ("layer_types", "hybrid_override_pattern")
_OF_A_LAYER = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
_DRAFT_VOCABULARY = 32_000


class Shape(NamedTuple):
    folder: Path
    overrides: dict[str, Any]
    name: str

    @classmethod
    def of(cls, folder: Path, **overrides: Any) -> "Shape":
        method = overrides.get("quantization_config", {}).get("quant_method")
        return cls(folder, overrides, f"{folder.name} in {method}" if method else folder.name)

    @property
    def layers(self) -> int:
        return len(read_facts(self.folder, self.overrides)[0].spec.layers.layers)

    def first_layers(self, count: int) -> "Shape":
        if count >= self.layers:
            return self
        config = read_json(self.folder / "config.json")
        cut = {"num_hidden_layers": count} | {key: config[key][:count] for key in _BY_LAYER if key in config}
        return Shape(self.folder, self.overrides | cut, f"{self.name}, {count} of {self.layers} layers")

    def eagle_head(self) -> Path:
        """Writes the config of an EAGLE-3 head for this model, shaped as the published ones are. Returns its folder."""
        hf = read_facts(self.folder, self.overrides)[1]().get_text_config()
        config = {key: getattr(hf, key, None) for key in _OF_A_LAYER} | {"model_type": "llama", "num_hidden_layers": 1}
        config["draft_vocab_size"] = min(_DRAFT_VOCABULARY, hf.vocab_size // 2)
        config["eagle_aux_hidden_state_layer_ids"] = [min(2, self.layers), self.layers // 2, max(self.layers - 3, 0)]
        text = json.dumps(config)
        folder = ROOT / "build/eagle-heads" / hashlib.sha256(text.encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "config.json").exists():
            (folder / "config.json").write_text(text)
        return folder

    def most_shards(self, devices: int) -> int:
        counts = valid_shard_counts(read_facts(self.folder, self.overrides)[0].spec.params())
        return max(count for count in counts if count <= devices and devices % count == 0)
