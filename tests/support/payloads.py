import base64
import io

import numpy as np
import torch


def torch_file(value, **how):
    file = io.BytesIO()
    torch.save(torch.from_numpy(value) if isinstance(value, np.ndarray) else value, file, **how)
    return file.getvalue()


def npy_file(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def encoded(value):
    """As vLLM's clients send a tensor."""
    return base64.b64encode(value if isinstance(value, bytes) else torch_file(value)).decode()
