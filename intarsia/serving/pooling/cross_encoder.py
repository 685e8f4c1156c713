"""Reads what a folder that sentence-transformers' `CrossEncoder` saved says about scores."""

from dataclasses import dataclass, replace
from pathlib import Path

from intarsia.formats.json_file import read_json
from intarsia.model.blocks.score_head import ScoreHead, TokenHead
from intarsia.model.config.score_heads import activation_of_class
from intarsia.serving.pooling.sentence_model import TextRules, has_modules, list_modules, read_if_there, read_text_rules


@dataclass(frozen=True)
class CrossEncoder:
    head: ScoreHead | TokenHead | None = None
    text: TextRules = TextRules()
    fault: str | None = None  # If the folder's scores cannot be had, this says why. The bare model is still served.

    @classmethod
    def read(cls, folder: Path, head: ScoreHead | TokenHead | None, max_positions: int) -> "CrossEncoder":
        """Corrects the head that the model's config describes. Any other kind of folder leaves it as it is."""
        config = read_if_there(folder / "config_sentence_transformers.json")
        if not has_modules(folder) or config.get("model_type") != "CrossEncoder":
            return cls(head)
        try:
            # A classifier_from_token takes the place of the folder's own tokens.
            if not isinstance(head, TokenHead):
                head = _head_of_modules(folder, head)
                if config.get("activation_fn"):
                    head = replace(head, activation=activation_of_class(config["activation_fn"]))
            return cls(head, read_text_rules(folder, config, max_positions))
        except ValueError as error:
            return cls(fault=f"{folder} cannot give the scores that sentence-transformers does. {error}")


def _head_of_modules(folder: Path, of_config: ScoreHead | None) -> ScoreHead | TokenHead:
    modules = list_modules(folder)
    kinds = [kind for kind, _ in modules]
    if of_config and kinds == ["Transformer"]:
        return of_config
    if of_config or kinds != ["Transformer", "LogitScore"]:
        raise ValueError(f"Its modules are {', '.join(kinds)}; expected a classifier alone, or else a LogitScore.")
    config = read_json(modules[1][1] / "config.json")
    tokens = tuple(config[name] for name in ("false_token_id", "true_token_id") if config.get(name) is not None)
    if not tokens:
        raise ValueError("Its LogitScore has no true_token_id.")
    return TokenHead(tokens, subtracts=len(tokens) == 2, activation="sigmoid")
