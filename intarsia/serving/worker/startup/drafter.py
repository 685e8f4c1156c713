"""Adds the drafter that `speculative_config` names to a model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from intarsia.model.drafters.loading import TargetModel, open_drafter
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.model.loading.tensor_reader import ReadTensor
from intarsia.model.params import valid_shard_counts
from intarsia.serving.config.speculative import NGRAM, SpeculativeConfig
from intarsia.serving.worker.served_model import ServedModel


def with_drafter(
    given: Mapping[str, Any] | None, model: ServedModel, checkpoint: Checkpoint, target: Callable[[], TargetModel]
) -> tuple[ServedModel, ReadTensor | None]:
    """Returns the model as it speculates, and its drafter's tensors if it has one.

    Only a drafter calls `target`, since that imports transformers, which a warm start otherwise does without.
    """
    if not given:
        return model, None
    config = SpeculativeConfig.of(given)
    if config.method == NGRAM:
        return replace(model, speculation=config), None

    # As in vLLM, an MTP head may be named by the model that has it.
    is_own_head = config.model is None or (config.method == "mtp" and config.model == checkpoint.name)
    source = None if is_own_head else replace(checkpoint.beside(str(config.model)), revision=config.revision)
    subject = f"The drafter {source.name}" if source else "The model's MTP head"
    try:
        drafter, read = open_drafter(config.method, source, target())
    except (OSError, ValueError, KeyError) as error:
        cause = f"its config lacks {error}" if isinstance(error, KeyError) else str(error).removesuffix(".")
        raise ValueError(f"{subject} cannot be used: {cause}.") from error
    if model.shards not in (valid := valid_shard_counts(drafter.params())):
        sizes = ", ".join(map(str, valid))
        raise ValueError(f"{subject} cannot be split by tensor_parallel_size {model.shards}; these sizes can: {sizes}.")

    count = config.num_speculative_tokens or drafter.usual_drafts
    if not count:
        raise ValueError("speculative_config needs num_speculative_tokens, since the drafter's config suggests none.")
    if 1 < drafter.block_size <= count:
        raise ValueError(
            f"{subject} drafts at most {drafter.block_size - 1} tokens; num_speculative_tokens is {count}."
        )
    drafter = replace(drafter, layers=replace(drafter.layers, is_unrolled=model.spec.layers.is_unrolled))
    return replace(model, speculation=replace(config, num_speculative_tokens=count), drafter=drafter), read
