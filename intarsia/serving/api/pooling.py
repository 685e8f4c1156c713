"""A prompt's embedding: its final hidden states, pooled into one vector."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from intarsia.serving.errors import InputError
from intarsia.serving.outputs import RequestOutput
from intarsia.serving.sampling_params import RequestOutputKind, SamplingParams


@dataclass
class EmbeddingOutput:
    """A prompt's pooled hidden states.

    Attributes:
        embedding: The vector. It has as many numbers as the model's hidden size.
    """

    embedding: list[float]


@dataclass
class EmbeddingRequestOutput:
    """What `LLM.embed` returns for one prompt.

    Attributes:
        request_id: An id that the engine made up.
        outputs: Holds the vector, as `outputs.embedding`.
        prompt_token_ids: One id for each position of the prompt. It is 0 where a row came without an id.
        num_cached_tokens: How many positions of the prompt came from the prefix cache.
    """

    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int


def pooling_params(pooling: str) -> SamplingParams:
    """An embedding is computed as a one-token generation that returns its hidden states. The token is dropped."""
    if pooling not in ("last", "mean"):
        raise InputError("pooling must be 'last' or 'mean'.", "pooling")
    return SamplingParams(
        temperature=0,
        max_tokens=1,
        detokenize=False,
        return_hidden_states=pooling,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def pooled(output: RequestOutput, normalize: bool) -> Float[np.ndarray, " hidden"]:
    """Takes the vector from the output of a request that had `pooling_params`."""
    sample = output.outputs[0]
    vector = sample.hidden_states
    if vector is None:
        reason = sample.stop_reason or "It was aborted."
        raise InputError(f"Prompt {output.index}: {reason}")
    if not normalize:
        return vector
    length = np.linalg.norm(vector)
    if length == 0:
        return vector
    return vector / length
