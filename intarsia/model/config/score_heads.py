"""Reads from a config which head a classifier, a reranker or a reward model has. No family has code for that."""

from dataclasses import replace
from typing import Any

from intarsia.model.blocks.score_head import Activation, ScoreHead, TokenHead

# An architecture with a head has one of these endings, in lower case.
HEAD_ENDINGS = ("forsequenceclassification", "fortokenclassification", "forrewardmodel", "forprocessrewardmodel")

_REWARD_MODULES = ("score.0", "score.2")
_STEP_TAG_ID = 151651  # This is <extra_0>, which ends each step for Qwen's process reward models.
_ACTIVATION_OF_PROBLEM: dict[str, Activation] = {"regression": "identity", "multi_label_classification": "sigmoid"}
_ACTIVATION_OF_CLASS: dict[str, Activation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Tanh": "tanh"}
# These are vLLM's names for the two ways to make labels of tokens.
_DIFFERENCE = "from_2_way_softmax"
_ONE_FOR_EACH = "no_post_processing"


def read_score_head(hf: Any) -> ScoreHead | TokenHead | None:
    """Returns the head that the config's architecture has, or None for a model that only generates."""
    if getattr(hf, "classifier_from_token", None) is not None:
        return _token_head(hf)
    architecture = (hf.architectures or [""])[0].lower()
    if not architecture.endswith(HEAD_ENDINGS):
        return None

    head = sequence_head(hf)
    if architecture.endswith("forsequenceclassification"):
        return head
    head = replace(head, task="token_classify", has_bias=True)
    if architecture.endswith("fortokenclassification"):
        return replace(head, scores_prompts=False, has_bias=getattr(hf, "token_classification_bias", True))
    head = replace(head, modules=_REWARD_MODULES)
    if architecture.endswith("forrewardmodel"):
        return replace(head, labels=("LABEL_0",), activation="identity")
    labels = "LABEL_0", "LABEL_1"
    return replace(head, labels=labels, activation="softmax", scores_prompts=False, step_tag_id=_STEP_TAG_ID)


def sequence_head(hf: Any) -> ScoreHead:
    """Returns the head that transformers gives this config for sequence classification."""
    text = hf.get_text_config()
    labels = tuple(str(label) for _, label in sorted(hf.id2label.items()))
    return ScoreHead(labels, text.hidden_size, _activation(hf, len(labels)), pad_id=getattr(text, "pad_token_id", None))


def activation_of_class(name: str) -> Activation:
    """Returns the activation that sentence-transformers names by the path of a torch class."""
    class_name = name.rpartition(".")[2]
    if not name.startswith("torch.") or class_name not in _ACTIVATION_OF_CLASS:
        raise ValueError(f"The activation_fn {name} is not supported; these are: {', '.join(_ACTIVATION_OF_CLASS)}.")
    return _ACTIVATION_OF_CLASS[class_name]


def _token_head(hf: Any) -> TokenHead:
    tokens = hf.classifier_from_token
    if not isinstance(tokens, list) or not tokens or not all(type(token) in (str, int) for token in tokens):
        raise ValueError(f"classifier_from_token must be a list of tokens, such as ['no', 'yes'], got {tokens!r}.")
    method = getattr(hf, "method", None) or (_DIFFERENCE if len(tokens) == 2 else _ONE_FOR_EACH)
    if method not in (_DIFFERENCE, _ONE_FOR_EACH):
        raise ValueError(f"The method {method!r} is not supported; choose from {_DIFFERENCE}, {_ONE_FOR_EACH}.")
    subtracts = method == _DIFFERENCE
    if subtracts and len(tokens) != 2:
        raise ValueError(f"The method {_DIFFERENCE} needs two tokens in classifier_from_token, got {len(tokens)}.")
    label_count = 1 if subtracts else len(tokens)
    return TokenHead(tuple(tokens), subtracts, _activation(hf, label_count))


def _activation(hf: Any, label_count: int) -> Activation:
    """Chooses as vLLM does: by the problem_type, then by what sentence-transformers noted, then by the labels."""
    problem_type = getattr(hf, "problem_type", None)
    if problem_type in _ACTIVATION_OF_PROBLEM:
        return _ACTIVATION_OF_PROBLEM[problem_type]
    noted = (getattr(hf, "sentence_transformers", None) or {}).get("activation_fn")
    noted = noted or getattr(hf, "sbert_ce_default_activation_function", None)
    if noted and not problem_type:
        return activation_of_class(noted)
    return "sigmoid" if label_count == 1 else "softmax"
