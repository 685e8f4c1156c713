"""Checks the embeddings of sentence-transformers folders against transformers' hidden states and torch's modules."""

import json
import shutil

import httpx
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import processors

from intarsia import InputError, PoolingParams
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.server.settings import Settings
from intarsia.serving.pooling.sentence_model import SentenceModel
from tests.support.hub import cached_copy
from tests.support.serving import serve_in_thread
from tests.support.tiny import BOS, EOS, HIDDEN, save_tokenizer

TEXT = "A Short Text."
MEAN = ("Pooling", {"pooling_mode": "mean"}, None)
LAST = ("Pooling", {"pooling_mode": "lasttoken"}, None)
NORMALIZE = ("Normalize", None, None)
PROMPTS = {"prompts": {"query": "Q: ", "document": None}}


def save_modules(folder, *modules, transformer=None, **config):
    """Saves modules, each of which is given as its class, its config and its tensors."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, own_config, tensors) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if own_config is not None:
            (folder / f"{index}_{kind}").mkdir(exist_ok=True)
            (folder / f"{index}_{kind}/config.json").write_text(json.dumps(own_config))
        if tensors is not None:
            safetensors.torch.save_file(tensors, folder / f"{index}_{kind}/model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    (folder / "sentence_bert_config.json").write_text(json.dumps(transformer or {}))
    return folder


def dense(inputs, outputs, **config):
    layers = torch.nn.ModuleDict({"linear": torch.nn.Linear(inputs, outputs)}).requires_grad_(False)
    return ("Dense", {"in_features": inputs, "out_features": outputs} | config, layers.state_dict()), layers["linear"]


def vector_of(llm, prompt=TEXT, **options):
    return np.array(llm.embed(prompt, use_tqdm=False, **options)[0].outputs.embedding)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, 1e-4, 1e-4)


@pytest.fixture
def states_of(llm, reference):
    def states_of(text, **how):
        return torch.tensor(reference.states(reference.embed(llm.get_tokenizer().encode(text, **how))))

    return states_of


@pytest.fixture
def with_modules(llm, tmp_path, monkeypatch):
    """Gives the shared engine a folder's modules."""

    def with_modules(*modules, **config):
        model = SentenceModel.read(save_modules(tmp_path, *modules, **config), HIDDEN, max_positions=100)
        monkeypatch.setattr(llm._service, "sentence_model", model)
        return llm

    return with_modules


def weighted_mean(states, start=0):
    weights = torch.arange(1.0, len(states) + 1)[start:]
    return weights @ states[start:] / weights.sum()


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode": "mean"}, lambda x: x.mean(0)),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, lambda x: x[-1]),
        ({"pooling_mode": "weightedmean"}, weighted_mean),
        ({"pooling_mode": ["mean_sqrt_len_tokens", "cls"]}, lambda x: torch.cat([x.sum(0) / len(x) ** 0.5, x[0]])),
        ({"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}, lambda x: torch.cat([x.amax(0), x[-1]])),
    ],
)
def test_each_kind_of_pooling(with_modules, states_of, config, pool):
    assert_close(vector_of(with_modules(("Pooling", config, None))), pool(states_of(TEXT)))


@pytest.mark.parametrize("name", ["Identity", "Tanh", "ReLU", "Sigmoid", "SiLU", "GELU"])
def test_a_dense_layer_with_each_activation(with_modules, states_of, name):
    module, linear = dense(HIDDEN, 8, activation_function=f"torch.nn.modules.activation.{name}")
    assert_close(vector_of(with_modules(LAST, module)), getattr(torch.nn, name)()(linear(states_of(TEXT)[-1])))


def test_a_chain_of_modules_and_the_callers_options(with_modules, states_of):
    module, linear = dense(HIDDEN, HIDDEN, use_residual=True)
    scale, bias = torch.randn(2, HIDDEN)
    norm = ("LayerNorm", {"dimension": HIDDEN}, {"norm.weight": scale.clone(), "norm.bias": bias.clone()})
    llm = with_modules(MEAN, ("Dropout", None, None), module, norm, NORMALIZE, truncate_dim=10)

    def projected(x):
        return torch.nn.functional.layer_norm(linear(x).tanh() + x, [HIDDEN], scale, bias)

    mean, last = projected(states_of(TEXT).mean(0)), projected(states_of(TEXT)[-1])
    assert_close(vector_of(llm), mean[:10] / mean.norm())
    assert_close(vector_of(llm, normalize=True), mean[:10] / mean[:10].norm())
    assert_close(vector_of(llm, pooling="last", normalize=False), last[:10])


def test_prompts_go_before_a_text_and_may_be_left_out_of_the_pooling(with_modules, states_of):
    pooling = ("Pooling", {"pooling_mode": "weightedmean", "include_prompt": False}, None)
    llm = with_modules(pooling, **PROMPTS, default_prompt_name="query", transformer={"do_lower_case": True})
    text, ids = llm.embed(iter([TEXT, llm.get_tokenizer().encode(TEXT)]))
    assert_close(text.outputs.embedding, weighted_mean(states_of("q: a short text."), start=4))
    assert_close(ids.outputs.embedding, weighted_mean(states_of(TEXT)))
    assert_close(vector_of(llm, prompt_name="document"), weighted_mean(states_of("a short text.")))
    with pytest.raises(InputError, match="these are: query, document"):
        llm.embed(TEXT, prompt_name="passage")
    with pytest.raises(InputError, match="not with ids or rows") as refusal:
        llm.embed(iter([TEXT, [4, 5]]), prompt_name="query")
    [finished] = refusal.value.outputs
    assert_close(finished.outputs.embedding, text.outputs.embedding)


def test_a_text_goes_through_the_chat_template_and_keeps_its_ending(with_modules, states_of):
    transformer = {
        "modality_config": {"message": {"method": "forward", "method_output_name": "last_hidden_state"}},
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
        "max_seq_length": 24,
    }
    llm = with_modules(LAST, **PROMPTS, transformer=transformer)
    for name, rendered in ((None, f"<s>user:{TEXT}</s><s>"), ("query", "<s>system:Q: </s><s>user:A Sh</s><s>")):
        assert_close(vector_of(llm, prompt_name=name), states_of(rendered, add_special_tokens=False)[-1])


def test_the_route_obeys_the_folder(with_modules, states_of):
    module, linear = dense(HIDDEN, 8)
    llm = with_modules(MEAN, module, **PROMPTS)
    with serve_in_thread(llm._service, Settings(["tiny"])) as url:
        body = {"input": ["a", TEXT], "prompt_name": "query", "dimensions": 8}
        data = httpx.post(f"{url}/v1/embeddings", json=body).json()["data"]
    for text, entry in zip(body["input"], data, strict=True):
        assert_close(entry["embedding"], linear(states_of(f"Q: {text}").mean(0)).tanh())


def test_dimensions_cut_a_vector_after_the_folders_own_normalize(with_modules, states_of):
    llm = with_modules(MEAN, NORMALIZE)
    mean = states_of(TEXT).mean(0)
    eight = PoolingParams(dimensions=8)
    assert_close(vector_of(llm, pooling_params=eight), mean[:8] / mean.norm())
    with serve_in_thread(llm._service, Settings(["tiny"])) as url:
        body = {"input": TEXT, "dimensions": 8, "normalize": True}
        [entry] = httpx.post(f"{url}/v1/embeddings", json=body).json()["data"]
    assert_close(entry["embedding"], mean[:8] / mean[:8].norm())
    with pytest.raises(InputError, match=f"the model gives {HIDDEN} numbers"):
        llm.embed(TEXT, pooling_params=PoolingParams(dimensions=HIDDEN + 1))


def test_a_model_without_a_head_cuts_a_text_and_keeps_the_token_that_is_pooled(start, reference, tmp_path):
    reference.model.model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, model_max_length=9)
    specials = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=specials)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="lack the tensor lm_head.weight"):
        start(tmp_path)
    llm = start(save_modules(tmp_path, LAST))
    with pytest.raises(InputError, match="saved without a head"):
        llm.generate(TEXT)

    ids = tokenizer.encode(TEXT, truncation=True)
    assert len(ids) == 9
    assert_close(vector_of(llm), reference.states(reference.embed(ids))[-1])
    with pytest.raises(InputError, match="modules have other weights"):
        llm.update_weights(save_modules(tmp_path, LAST, dense(HIDDEN, 8)[0]))
    [shorter] = llm.embed(TEXT, tokenization_kwargs={"truncate_prompt_tokens": 5})
    assert shorter.prompt_token_ids == tokenizer.encode(TEXT, truncation=True, max_length=5)


@pytest.mark.parametrize(
    ("modules", "config", "message"),
    [
        ([("WeightedLayerPooling", None, None), MEAN], {}, "Its modules are Transformer, WeightedLayerPooling"),
        ([("Pooling", {"pooling_mode": "median"}, None)], {}, "pooling_mode 'median'"),
        ([MEAN, dense(HIDDEN + 1, 8)[0]], {}, "2_Dense holds the tensors"),
        ([MEAN, dense(HIDDEN, 8, activation_function="mine.Tanh")[0]], {}, "activation_function mine.Tanh"),
        ([MEAN, dense(HIDDEN, 8, module_input_name="token_embeddings")[0]], {}, "module_input_name"),
        ([MEAN], {"transformer": {"config_args": {"is_causal": False}}}, "sets is_causal"),
        ([MEAN], {"transformer": {"transformer_task": "fill-mask"}}, "sets transformer_task"),
        ([MEAN], {"default_prompt_name": "query"}, "not among its prompts"),
    ],
)
def test_what_we_lack_is_refused_by_name(tmp_path, modules, config, message):
    with pytest.raises(ValueError, match=message):
        SentenceModel.read(save_modules(tmp_path, *modules, **config), HIDDEN, max_positions=100)


def test_a_newer_checkpoint_must_have_the_same_projection(tmp_path):
    def read(module):
        return SentenceModel.read(save_modules(tmp_path, MEAN, module), HIDDEN, max_positions=100)

    module, _ = dense(HIDDEN, 8)
    served = read(module)
    served.check_same_weights(read(module))
    with pytest.raises(ValueError, match="modules have other weights"):
        served.check_same_weights(read(dense(HIDDEN, 8)[0]))


def test_a_reranker_is_served_as_the_bare_model(tmp_path):
    save_modules(tmp_path, ("LogitScore", None, None), model_type="CrossEncoder")
    assert SentenceModel.read(tmp_path, HIDDEN, max_positions=100) == SentenceModel(HIDDEN)


def test_a_checkpoint_that_was_converted_without_its_modules_is_the_bare_model(tmp_path, caplog):
    save_modules(tmp_path, MEAN, NORMALIZE, default_prompt_name="query", **PROMPTS)
    (tmp_path / "intarsia.json").write_text("{}")
    assert SentenceModel.read(tmp_path, HIDDEN, max_positions=100).pooling.modes == ("mean",)
    shutil.rmtree(tmp_path / "1_Pooling")
    assert SentenceModel.read(tmp_path, HIDDEN, max_positions=100) == SentenceModel(HIDDEN)
    assert "convert the original model again" in caplog.text
    (tmp_path / "intarsia.json").unlink()
    with pytest.raises(ValueError, match="1_Pooling"):
        SentenceModel.read(tmp_path, HIDDEN, max_positions=100)


def test_a_cache_without_the_modules_is_the_bare_model_while_offline(folder_of, tmp_path, monkeypatch, caplog):
    def no_connection(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.model_info", no_connection)
    snapshot = save_modules(cached_copy(folder_of("llama"), tmp_path, "someone/tiny"), MEAN)
    shutil.rmtree(snapshot / "1_Pooling")
    checkpoint = Checkpoint("someone/tiny", download_dir=str(tmp_path))
    assert SentenceModel.read(checkpoint.small_files(), HIDDEN, 100, checkpoint.is_offline) == SentenceModel(HIDDEN)
    assert "start once online" in caplog.text
