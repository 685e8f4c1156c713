"""Applies the model's head to the last hidden states of a session's sequences."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from intarsia.serving.engine.batch.step import SAMPLER_ENTRY, Sample
from intarsia.serving.engine.client import run_when_possible
from intarsia.serving.engine.commands import ApplyHead
from intarsia.serving.engine.features.hooks import switch_on_for_logits
from intarsia.serving.engine.features.sessions import OnlyFed
from intarsia.serving.inputs.sessions import FedSequence
from intarsia.serving.service import Service


def logits_after(service: Service, sequences: Sequence[FedSequence]) -> Float[np.ndarray, "sequences vocab"]:
    service.check_generates()
    limits = service.limits
    adapter = sequences[0].adapter if sequences else None
    vocab_size = adapter.vocab_size if adapter else limits.base_vocab_size
    logits = np.empty((len(sequences), vocab_size), np.float32)
    for start in range(0, len(sequences), limits.sampler_buckets.top):
        some = sequences[start : start + limits.sampler_buckets.top]
        padded = np.asarray(run_when_possible(service.engine, _command_for(service, some)))
        logits[start : start + len(some)] = padded[: len(some), :vocab_size]
    return logits


def _command_for(service: Service, sequences: Sequence[FedSequence]) -> ApplyHead:
    limits = service.limits
    size = limits.sampler_buckets.fit(len(sequences))
    hidden = np.zeros((size, limits.hidden_size), limits.activation_dtype)
    sample = Sample(np.zeros(size, SAMPLER_ENTRY))
    sample.entries["is_live"][: len(sequences)] = True
    sample.entries["slot"] = limits.spare_slot
    for entry, sequence in enumerate(sequences):
        hidden[entry] = sequence.request.features[OnlyFed].hidden
        if (prompt := sequence.prompt).hooks:
            last = len(prompt) - 1
            switch_on_for_logits(sample, entry, prompt, last, prompt.token_at(last), sequence.seed)
    return ApplyHead(sample, hidden, sequences[0].adapter, sequences[0].prompt.hooks)
