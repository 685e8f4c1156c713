"""A prompt's embedding: its pooled hidden states."""

from dataclasses import dataclass

import numpy as np

from intarsia.serving.errors import InputError
from intarsia.serving.outputs import RequestOutput
from intarsia.serving.sampling_params import RequestOutputKind, SamplingParams


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int


def pooling_params(pooling: str) -> SamplingParams:
    if pooling not in ("last", "mean"):
        raise InputError("pooling must be 'last' or 'mean'.", "pooling")
    return SamplingParams(
        temperature=0,
        max_tokens=1,
        detokenize=False,
        return_hidden_states=pooling,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def pooled(output: RequestOutput, normalize: bool) -> np.ndarray:
    if (vector := output.outputs[0].hidden_states) is None:
        raise InputError(f"Prompt {output.index}: {output.outputs[0].stop_reason or 'It was aborted.'}")
    return vector / (np.linalg.norm(vector) or 1) if normalize else vector
