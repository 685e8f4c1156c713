"""Compares the model that a config gives us with transformers' own, which is built on the meta device."""

import math
import re
from functools import partial

import numpy as np
import torch
import transformers

from intarsia.model.blocks.rope import Rope
from intarsia.model.config.schemes import without_schemes
from intarsia.model.loading.tensor_names import our_name
from intarsia.model.loading.tensor_reader import TensorReader
from intarsia.model.loading.weight_files import StoredTensor
from intarsia.model.params import params_in

# What transformers holds and we have no use for, by the model's type.
_PAST_THE_FEATURE_LAYER = r"vision\.(encoder\.layers\.{last}|post_layernorm|head)\."
_UNUSED = {
    **dict.fromkeys(["axk2", "deepseek_v32", "glm_moe_dsa"], r".*\.indexer\."),
    "gemma3": r"vision\.head\.",
    "llava": _PAST_THE_FEATURE_LAYER,
    "llava_next": _PAST_THE_FEATURE_LAYER,
}
# One token, whose angles show the frequencies and the axis that each follows.
_POSITIONS = np.array([[1, 2, 3]])


def meta_model(config):
    kinds = transformers.AutoModelForMultimodalLM, transformers.AutoModelForCausalLM
    kind = next(kind for kind in kinds if type(config) in kind._model_mapping)
    with torch.device("meta"):
        return kind.from_config(config)


def assert_same_model(spec, folder):
    """Checks the shapes and the ropes of `spec` against what transformers makes of the folder's config."""
    model = meta_model(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    assert_same_shapes(spec, model)
    assert_same_ropes(spec, model)


def assert_same_shapes(spec, model):
    tensors = model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}  # a tied head counts once
    shapes = {name: tuple(tensors[name].shape) for name in first_names.values()}
    used = set()

    def read_zeros(name, index):
        used.add(name)
        return np.broadcast_to(np.float32(0), shapes[name])[index]

    stored = {
        name: partial(StoredTensor, shape, np.dtype(np.float32), partial(read_zeros, name))
        for name, shape in shapes.items()
    }
    read = TensorReader("transformers' model", stored)
    params = params_in([without_schemes(spec).params(), *(modality.params() for modality in spec.modalities)])
    declared = {name: tensor.stored_shape for param in params for name, tensor in param.named_tensors()}
    for name, shape in declared.items():
        read(name, shape, ())  # raises if transformers lacks it, or gives it another shape
    assert sum(map(math.prod, declared.values())) == sum(math.prod(shapes[name]) for name in used)
    missed = sorted(name for name in shapes.keys() - used if not _is_unused(our_name(name), model.config))
    assert not missed, f"We do not load {missed}"


def _is_unused(name, config):
    if config.model_type not in _UNUSED:
        return False
    depth = getattr(getattr(config, "vision_config", None), "num_hidden_layers", 0)
    return re.match(_UNUSED[config.model_type].format(last=depth - 1), name)


def assert_same_ropes(spec, model):
    decoder = model.get_decoder()
    if not hasattr(decoder, "rotary_emb"):
        assert not spec.layers.find(Rope)
        return
    rotary = type(decoder.rotary_emb)(decoder.config)  # the model's own has no values
    ropes = [(index, rope) for index, layer in enumerate(spec.layers.layers) for rope in layer.find(Rope)]
    assert ropes
    has_axes = hasattr(rotary, "mrope_section")
    positions = _POSITIONS if has_axes else _POSITIONS[:, [0, 0, 0]]
    position_ids = torch.tensor(positions.T[:, None] if has_axes else positions.T[:1])
    for index, rope in ropes:
        layer_type = [] if hasattr(rotary, "inv_freq") else [decoder.config.layer_types[index]]
        given = rotary(torch.ones(1), position_ids, *layer_type)
        is_complex = not isinstance(given, tuple)
        expected = (given if is_complex else given[0] + 1j * given[1])[0].numpy()
        cosines, sines = np.asarray(rope.table(positions))
        found = cosines + 1j * sines
        # The others repeat the table for the second half of a head.
        if not is_complex and model.config.model_type != "gpt_oss":
            found = np.tile(found, 2)
        np.testing.assert_allclose(np.angle(found), np.angle(expected), rtol=1e-5, err_msg="frequencies")
        np.testing.assert_allclose(np.abs(found), np.abs(expected), rtol=1e-5, err_msg="attention factor")
