"""Runs the model's towers outside any request, for a caller who needs their rows on the host."""

from concurrent.futures import Future

import numpy as np
from jaxtyping import Float

from intarsia.serving.engine.client import EngineClient, run_when_possible
from intarsia.serving.engine.commands import Encode
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.engine.request.spans.host_rows import Rows


class TowerRunner:
    def __init__(self, engine: Future[EngineClient]) -> None:
        """Takes the engine that is to come, since the readers are set up first, so that a bad option fails early."""
        self._engine = engine

    def version(self, adapter: Adapter | None) -> bytes:
        """Identifies the weights that the towers have under this adapter."""
        return b"%d " % self._engine.result().weight_updates + (adapter.tower_key if adapter else b"")

    def run(
        self,
        encoding: Encoding,
        width: int,
        adapter: Adapter | None,
        salt: str | None = None,
        wants_scores: bool = False,
    ) -> tuple[Rows, Float[np.ndarray, " rows"] | None]:
        """Returns the rows, and their scores if those are wanted. Prompts with the salt find the rows cached."""
        rows = []
        scores = []
        # Each input is a call of its own, so that running requests get their steps in between.
        for index, one in enumerate(encoding.inputs):
            pieces = run_when_possible(self._engine.result(), Encode(encoding, index, adapter, salt, wants_scores))
            padded = np.concatenate([np.asarray(piece.rows, np.float32)[0] for piece in pieces])
            rows.append(padded[: one.rows, :width])
            if wants_scores:
                scores.append(np.asarray(pieces[0].scores)[0, : one.rows])
        ordered_rows = np.concatenate(rows)[encoding.order]
        if not scores:
            return ordered_rows, None
        return ordered_rows, np.concatenate(scores)[encoding.order]
