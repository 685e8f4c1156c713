"""Works out how a prompt would be cut, for `LLM.draw`."""

from itertools import pairwise

from intarsia.serving.display import PromptStrip, Stretch
from intarsia.serving.engine.encoder_cache import EncoderCache
from intarsia.serving.engine.request import Request
from intarsia.serving.service import Service


def draw(service: Service, request: Request) -> PromptStrip:
    prompt, limits = request.prompt, service.limits
    cached = service.thread.call(lambda engine: engine.scheduler.cache.lookup(request).length)
    starts, encoded = [cached], EncoderCache(limits)
    while starts[-1] < len(prompt):
        encoded.begin_step()
        end = prompt.cut_before(min(starts[-1] + limits.token_budget, len(prompt)))
        starts.append(encoded.schedule_encoding(prompt, starts[-1], end))

    def stretch(start: int, end: int) -> Stretch:
        for span, _, _ in prompt.overlaps(start, end):
            return Stretch("image" if span.placement.shown_id else "rows", start, end)
        ids = prompt.ids[start:end].tolist()
        return Stretch("text", start, end, service.tokenizer.backend.decode(ids, False) if service.tokenizer else None)

    edges = sorted({0, *starts, *(edge for span in prompt.spans for edge in (span.start, span.end))})
    return PromptStrip([stretch(*pair) for pair in pairwise(edges)], cached, sorted(set(starts) - {len(prompt)}))
