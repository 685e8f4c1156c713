"""A KV prefix: first positions whose keys and values are given, and which the model therefore never runs on."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

# Along the second axis, the keys come before the values.
KeysAndValues = Float[np.ndarray, "positions 2 layers kv_heads head_dim"]


@dataclass(frozen=True, eq=False)
class KVPrefix:
    content: KeysAndValues
    key: bytes  # This is a hash of the content.

    def __len__(self) -> int:
        return len(self.content)

    @property
    def nbytes(self) -> int:
        return self.content.nbytes
