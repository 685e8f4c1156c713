"""Puts the real model into the hub's cache, for tests that have no network."""

from intarsia.model.loading.checkpoint import Checkpoint

checkpoint = Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
checkpoint.tensor_reader(checkpoint.small_files())
