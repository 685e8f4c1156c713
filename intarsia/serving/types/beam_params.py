"""Defines the options of a beam search, with vLLM's names."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

from intarsia.serving.types.display import brief_repr
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.sampling_params import SamplingParams

# A search ranks by the model's own logprobs, and returns nothing else. So these must keep their defaults.
_NOT_WITH_BEAMS = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "stop": [],
    "min_tokens": 0,
    "thinking_token_budget": None,
    "logprob_token_ids": None,
    "structured_outputs": None,
    "logit_bias": None,
    "bad_words": [],
    "return_hidden_states": None,
    "return_attention": None,
}


@dataclass
class BeamSearchParams:
    """Holds the options of `LLM.beam_search`.

    Attributes:
        beam_width: How many sequences are kept at each step, and returned. At most half the engine's `max_logprobs`.
        max_tokens: The most tokens per sequence, cut to what the context leaves.
        ignore_eos: If True, the model's end-of-text tokens end no sequence.
        temperature: Accepted for vLLM's sake. Beams are ranked by the model's own logprobs.
        length_penalty: The final ranking divides each logprob by the sequence's length, prompt included, to this power.
        include_stop_str_in_output: If True, a sequence keeps the end-of-text token that ended it.
        allowed_token_ids: The only ids that may be generated.
        skip_special_tokens: If True, special tokens are left out of the text.
        steering: As in `SamplingParams`.
        hooks: As in `SamplingParams`, but none that makes records.
    """

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    _: KW_ONLY
    allowed_token_ids: list[int] | None = None
    skip_special_tokens: bool = True
    steering: list[dict[str, Any]] | None = None
    hooks: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return brief_repr(self)


@dataclass(kw_only=True)
class BeamSampling(SamplingParams):
    """Describes a search as the engine takes it: its `n` samples are the best `n` sequences."""

    length_penalty: float = 1.0

    @classmethod
    def of(cls, params: BeamSearchParams) -> "BeamSampling":
        if not isinstance(params, BeamSearchParams):
            raise InputError("params must be a BeamSearchParams.", "params")
        options = dict(vars(params))
        width = options.pop("beam_width")
        if not isinstance(width, Integral) or width < 1:
            raise InputError(f"beam_width must be an integer from 1 up, got {width!r}.", "beam_width")
        return cls(n=int(width), logprobs=2 * int(width), **options)

    def _check_combinations(self) -> None:
        if not isinstance(self.length_penalty, Real) or not abs(self.length_penalty) <= 32:
            raise InputError("length_penalty must be a number in [-32, 32].", "length_penalty")
        if self.max_tokens == 0:
            raise InputError("max_tokens must be from 1 up in a beam search.", "max_tokens")
        self.logit_bias = self.logit_bias or None
        for name, neutral in _NOT_WITH_BEAMS.items():
            if getattr(self, name) != neutral:
                raise InputError(f"{name} is not supported in a beam search.", name)
        # Nothing is drawn.
        self.temperature = 0
