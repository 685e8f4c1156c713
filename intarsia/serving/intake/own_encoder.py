"""Turns a request's data into an input of a user's own encoder."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from intarsia.model.towers.bucket import Bucket
from intarsia.model.towers.user_tower import UserTower, as_tuple
from intarsia.serving.engine.encoding import EncoderInput, Encoding
from intarsia.serving.errors import InputError
from intarsia.serving.intake.tensors import Base64, decode_base64, to_array

logger = logging.getLogger(__name__)

_MAX_DATA_BYTES = 2**28


def read_encoder_input(tower: UserTower, given: Any, field: str) -> Encoding:
    """Runs the encoder's `prepare` on the host. The engine runs the encoder itself later."""
    encoder = tower.encoder
    data = _decode(encoder.takes, given, field)
    with _users_code(tower, field):
        prepared = as_tuple(encoder.prepare(data))
        arrays = tuple(np.asarray(array) for array in prepared)
    bucket = _find_bucket(tower, arrays, field)
    with _users_code(tower, field):
        # Copy the arrays, since the caller may change its own afterwards.
        specs = tower.buckets[bucket]
        arrays = tuple(np.array(array, spec.dtype) for array, spec in zip(arrays, specs, strict=True))
        row_count = int(encoder.count_rows(*arrays)) if encoder.count_rows else bucket.rows
    if not 0 < row_count <= bucket.rows:
        raise _refusal(tower, field, f"it counts {row_count} rows; expected 1 to {bucket.rows}")
    encoder_input = EncoderInput.of(bucket, arrays, row_count, cost=bucket.rows)
    return Encoding((encoder_input,), np.arange(row_count))


def _decode(takes: str, given: Any, field: str) -> bytes | np.ndarray:
    data = given
    if takes != "bytes":
        data = to_array(given, field)
    elif isinstance(given, str | Base64):
        data = decode_base64(given, field, "the encoder's input")
    if isinstance(data, bytes) and len(data) <= _MAX_DATA_BYTES:
        return data
    if isinstance(data, np.ndarray) and data.nbytes <= _MAX_DATA_BYTES:
        return data
    raise InputError(f"{field} must be {takes} data of at most {_MAX_DATA_BYTES} bytes.", field)


def _find_bucket(tower: UserTower, arrays: tuple[np.ndarray, ...], field: str) -> Bucket:
    shapes = [array.shape for array in arrays]
    for bucket, specs in tower.buckets.items():
        if shapes == [spec.shape for spec in specs]:
            return bucket
    raise _refusal(tower, field, f"its input has the shapes {shapes}, which are those of no bucket")


@contextmanager
def _users_code(tower: UserTower, field: str) -> Iterator[None]:
    """Refuses the request if the encoder's code raises. Only a ValueError's message is meant for the client."""
    try:
        yield
    except ValueError as error:
        raise _refusal(tower, field, str(error)[:500]) from error
    except Exception as error:
        # Log the traceback without the message, which may quote the request's data.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.warning("The encoder %r raised %s:\n%s", tower.name, type(error).__name__, frames)
        raise _refusal(tower, field, type(error).__name__) from error


def _refusal(tower: UserTower, field: str, cause: str) -> InputError:
    return InputError(f"{field} was refused by the encoder {tower.name!r}: {cause}", field)
