"""Our renaming of tensors against transformers' own, which needs torch and so cannot be used at run time."""

from itertools import product

import pytest
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from intarsia.model.loading.tensor_names import find_name, our_name
from tests.support import tiny, tiny_vision
from tests.support.same_model import meta_model

CONFIGS = {
    **{family: tiny.CONFIGS[family] for family in ("llama", "gpt2", "mixtral", "nemotron-h", "qwen3.5")},
    **{
        f"{family} with images": lambda family=family: tiny_vision.FAMILIES[family]()[0]
        for family in ("llava-next", "idefics3", "gemma3", "qwen", "qwen3.5", "gemma4", "gemma4-unified", "mistral3")
    },
    "qwen2-audio": transformers.Qwen2AudioConfig,
}
WRAPPERS = ("model", "language_model", "vision_model", "backbone", "transformer")


def spellings_of(name):
    """Yields the name with up to two of its first words dropped, and up to three wrappers put before it."""
    words = name.split(".")
    for dropped, added in product(range(min(3, len(words))), range(4)):
        for wrappers in product(WRAPPERS, repeat=added):
            yield ".".join([*wrappers, *words[dropped:]])


@pytest.mark.parametrize("family", CONFIGS)
def test_every_name_that_transformers_takes_means_the_same_tensor(family):
    model = meta_model(CONFIGS[family]())
    tensors = model.state_dict()
    renamings = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)]
    one_of_each_part = {tuple(name.split(".")[:3]): name for name in tensors}.values()
    taken = [
        (stored, name)
        for name in one_of_each_part
        for stored in spellings_of(name)
        if rename_source_key(stored, renamings, [], model.base_model_prefix, tensors)[0] == name
    ]
    assert len(taken) > 2 * len(one_of_each_part)
    assert [stored for stored, name in taken if not find_name(our_name(name), {our_name(stored)})] == []
