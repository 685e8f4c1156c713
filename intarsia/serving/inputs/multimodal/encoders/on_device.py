"""Prepares the inputs of a user's encoder that is compiled as a tower, which the engine runs between its steps."""

from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from intarsia.model.towers.bucket import Bucket
from intarsia.model.towers.user_tower import UserTower
from intarsia.serving.engine.request.spans.encoding import EncoderInput, Encoding
from intarsia.serving.inputs.multimodal.encoders.own_encoder import OwnEncoder


class DeviceEncoder(OwnEncoder):
    def __init__(self, tower: UserTower, stopped: Future[str]) -> None:
        super().__init__(tower.encoder, stopped)
        self._buckets = tower.buckets

    def _rows_of_inputs(self, inputs: tuple[Any, ...], salt: str | None, field: str) -> Encoding:
        return self._run_users_code(partial(self._encoding, inputs), field, calls_user=bool(self.encoder.count_rows))

    def _encoding(self, inputs: tuple[Any, ...]) -> Encoding:
        bucket = self._find_bucket([np.shape(one) for one in inputs])
        # Copy the arrays, since the caller may change its own afterwards.
        arrays = tuple(np.array(one, spec.dtype) for one, spec in zip(inputs, self._buckets[bucket], strict=True))
        count = bucket.rows
        if self.encoder.count_rows:
            count = int(self.encoder.count_rows(*arrays))
        if not 0 < count <= bucket.rows:
            raise ValueError(f"it counts {count} rows; expected 1 to {bucket.rows}")
        return Encoding((EncoderInput.of(bucket, arrays, count, cost=bucket.rows),), np.arange(count))

    def _find_bucket(self, shapes: list[tuple[int, ...]]) -> Bucket:
        for bucket, specs in self._buckets.items():
            if shapes == [spec.shape for spec in specs]:
                return bucket
        raise ValueError(f"its input has the shapes {shapes}, which are those of no bucket")
