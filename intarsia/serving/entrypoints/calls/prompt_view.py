"""Works out for `LLM.draw` how much of a prompt is cached, and how the rest would be cut into prefill chunks."""

from itertools import pairwise
from typing import Any

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.commands import CachedLength
from intarsia.serving.engine.features.encoders.cache import EncoderCache
from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.engine.request.request import Request
from intarsia.serving.inputs.chat.conversation import as_prompt
from intarsia.serving.service import Service
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.display import PromptStrip, Stretch
from intarsia.serving.types.sampling_params import SamplingParams


def draw(service: Service, given: Any) -> PromptStrip:
    given, tokenization = as_prompt(given)
    params = SamplingParams(seed=0)  # Without a seed, it would use up one of the engine's.
    [generation] = service.prepare([given], params, tokenization)
    [request] = generation.requests
    prompt = request.prompt
    cached = service.engine.control(CachedLength(request))
    chunk_starts = _chunk_starts(request, cached, service.limits)

    edges = {0, *chunk_starts, len(prompt)}
    for span in prompt.spans:
        edges.update((span.start, span.end))
    stretches = [_stretch(prompt, start, end, service.tokenizer) for start, end in pairwise(sorted(edges))]
    return PromptStrip(stretches, cached, chunk_starts)


def _chunk_starts(request: Request, cached: int, limits: Limits) -> list[int]:
    """Cuts the prompt as the scheduler would, if it had each step's whole budget and an empty encoder cache."""
    prompt = request.prompt
    encoder_cache = EncoderCache(limits)
    starts = []
    start = cached
    while start < len(prompt):
        encoder_cache.end_step()
        latent = prompt.next_latent_span(start)
        if latent and latent.start == start:
            end = latent.end  # Its steps show as one chunk.
        else:
            last_end = latent.start if latent else len(prompt)
            end = prompt.cut_before(min(start + limits.token_budget, last_end))
            end = encoder_cache.schedule_encoding(request, start, end)
        if end > start:  # Otherwise the step only runs the encoder.
            starts.append(start)
        start = end
    return starts


def _stretch(prompt: Prompt, start: int, end: int, tokenizer: Tokenizer | None) -> Stretch:
    """Describes a range of positions, which must lie within one span or outside all spans."""
    spans = [span for span, _, _ in prompt.overlaps(start, end)]
    if spans:
        return Stretch(spans[0].placement.modality, start, end)
    if tokenizer is None:
        return Stretch("text", start, end)
    text = tokenizer.backend.decode(prompt.ids[start:end].tolist(), skip_special_tokens=False)
    return Stretch("text", start, end, text)
