"""Checks each kind of head against transformers: on each family, with media, with adapters, and once converted."""

import json

import numpy as np
import peft
import pytest
import torch
from transformers.models.auto import modeling_auto

from intarsia import InputError, LoRARequest, PoolingParams
from intarsia.commands import convert
from intarsia.model.families import FAMILIES
from intarsia.model.params import params_in
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.pooling.abilities import Abilities
from intarsia.serving.pooling.sentence_model import SentenceModel
from intarsia.serving.worker.startup.bootstrap import set_up
from tests.conftest import SMALL, VISION
from tests.support import tiny, tiny_audio, tiny_types, tiny_vision, video_files
from tests.support.docs import ROOT
from tests.support.reference import Reference, greedy
from tests.support.tiny import HIDDEN, PAD
from tests.support.tiny_heads import (
    SCORE_TEMPLATE,
    SEQUENCE,
    TOKEN,
    add_head,
    assert_close,
    logits_of,
    random_rows,
    save_classifier,
    templated,
)
from tests.support.tiny_video import VideoReference

pytestmark = pytest.mark.slow

IDS = list(range(20, 41))
LOGITS = PoolingParams(use_activation=False)
LABELS = {0: "bad", 1: "plain", 2: "good"}
CLASSES = {
    "sequence": (SEQUENCE, modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    "token": (TOKEN, modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES),
}
# Each model type that transformers has a head for maps to the name of its tiny config.
NAMES = {make().model_type: name for name, make in tiny.CONFIGS.items()} | {name: name for name in tiny_types.TYPES}


def data_of(llm, prompt, options=LOGITS, **how):
    return llm.encode(prompt, options, **how)[0].outputs.data


def abilities_of(folder, **options):
    """Reads a model as far as an engine does before it compiles."""
    config = EngineConfig.from_arguments(model=folder, **SMALL | options)
    setup = set_up(config, with_weights=True)
    return setup, Abilities.read(config, setup, None, SentenceModel(HIDDEN))


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [(kind, one) for kind in CLASSES for one in NAMES if one in CLASSES[kind][1] and one in FAMILIES],
)
def test_each_type_finds_all_its_tensors_and_its_head(tmp_path, kind, model_type):
    model = save_classifier(tmp_path, NAMES[model_type], CLASSES[kind][0], id2label=LABELS)
    setup, abilities = abilities_of(tmp_path)
    names = [name for param in params_in(setup.model.spec.params()) for name, _ in param.named_tensors()]
    assert [name for name in names if not setup.read_tensor.has(name)] == []

    states = model.base_model(torch.tensor([IDS]), use_cache=False).last_hidden_state[0].numpy()
    found = abilities.head.logits(abilities.head.weights, states)
    assert_close(found[-1] if kind == "sequence" else found, logits_of(model, IDS))


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma3", {}), ("gpt2", {}), ("phi", {}), ("qwen3.5", {}), ("qwen3", {"tensor_parallel_size": 2})],
)
def test_a_sequence_classifier(start, tmp_path, family, options):
    model = save_classifier(tmp_path, family, id2label=LABELS, pad_token_id=PAD)
    rows = random_rows(model, 19)
    with start(tmp_path, **options) as llm:
        for parts in ([[*IDS, PAD, PAD]], [IDS, rows]):
            expected = logits_of(model, *parts)
            [output] = llm.classify({"prompt_parts": parts})
            assert_close(output.outputs.probs, expected.softmax(0))
            assert output.outputs.label == LABELS[int(expected.argmax())]
        with pytest.raises(InputError, match="one label, and this has 3"):
            llm.score("a", "b")


@pytest.mark.parametrize(
    ("problem_type", "activate"), [("regression", lambda x: x), ("multi_label_classification", torch.sigmoid)]
)
def test_the_problem_type_chooses_the_activation(start, tmp_path, problem_type, activate):
    model = save_classifier(tmp_path, id2label=LABELS)
    with start(tmp_path, hf_overrides={"problem_type": problem_type}) as llm:
        assert_close(llm.classify(IDS)[0].outputs.probs, activate(logits_of(model, IDS)))


@pytest.mark.parametrize(("family", "changes"), [("gpt2", {}), ("llama", {"token_classification_bias": False})])
def test_a_token_classifier(start, tmp_path, family, changes):
    model = save_classifier(tmp_path, family, TOKEN, id2label=LABELS, **changes)
    rows = random_rows(model, 19)
    with start(tmp_path) as llm:
        assert_close(data_of(llm, {"prompt_parts": [IDS, rows]}, None), logits_of(model, IDS, rows).softmax(1))
        with pytest.raises(InputError, match="scores positions, and not whole prompts"):
            llm.classify(IDS)


def save_reward_model(folder, architecture, labels):
    reference = Reference(tiny.save_model("qwen2", folder))
    head = torch.nn.Sequential(torch.nn.Linear(HIDDEN, HIDDEN), torch.nn.ReLU(), torch.nn.Linear(HIDDEN, labels))
    head = add_head(folder, architecture, head, auto_map={"AutoConfig": "configuration_qwen2_rm.Qwen2RMConfig"})
    return reference, lambda *parts: head(torch.tensor(reference.states(reference.rows(*parts))))


def test_a_reward_model_also_once_converted(start, tmp_path):
    reference, rewards_of = save_reward_model(tmp_path / "model", "Qwen2ForRewardModel", labels=1)
    parts = IDS, reference.random_rows(5)
    convert.run(str(tmp_path / "model"), str(tmp_path / "converted"))
    for name in ("model", "converted"):
        with start(tmp_path / name) as llm:
            assert_close(data_of(llm, {"prompt_parts": parts}, None), rewards_of(*parts))
            assert_close(llm.classify({"prompt_parts": parts})[0].outputs.probs, rewards_of(*parts)[-1])


def test_converting_to_int8_keeps_the_head_exact(tmp_path):
    model = save_classifier(tmp_path / "model", "gpt2", TOKEN, id2label=LABELS)
    convert.run(str(tmp_path / "model"), str(tmp_path / "converted"), quantization="int8")
    weights = abilities_of(tmp_path / "converted", dtype="auto")[1].head.weights
    np.testing.assert_array_equal(weights["score.weight"], model.classifier.weight)
    np.testing.assert_array_equal(weights["score.bias"], model.classifier.bias)


def test_a_process_reward_model(start, tmp_path):
    reference, rewards_of = save_reward_model(tmp_path, "Qwen2ForProcessRewardModel", labels=2)
    parts = IDS, [9], reference.random_rows(5), [9, 3]
    with start(tmp_path) as llm:
        found = data_of(llm, {"prompt_parts": parts}, PoolingParams(step_tag_id=9))
        assert_close(found, rewards_of(*parts)[[21, 27]].softmax(1))
        with pytest.raises(InputError, match="step_tag_id 151651"):
            llm.encode(IDS)


def test_convert_classify_reads_a_head_that_the_architecture_lacks(start, tmp_path):
    model = save_classifier(tmp_path / "model", id2label=LABELS)
    add_head(tmp_path / "model", "LlamaForCausalLM", model.score, tie_word_embeddings=True)
    convert.run(str(tmp_path / "model"), str(tmp_path / "converted"))
    with start(tmp_path / "converted", convert="classify") as llm:
        assert_close(data_of(llm, IDS), logits_of(model, IDS))


def test_the_pooling_runner_serves_a_bare_backbone(start, reference, tmp_path):
    reference.model.model.save_pretrained(tmp_path)
    first, second = (torch.tensor(reference.states(reference.embed(ids))[-1]) for ids in (IDS, [5, 6]))
    with start(tiny.save_tokenizer(tmp_path), runner="pooling") as llm:
        assert_close(llm.score(IDS, [5, 6])[0].outputs.score, torch.cosine_similarity(first, second, 0))


# These have an untied head, a tied one with a cap, one with a bias, and one with a scale.
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi", "granite"])
def test_a_reranker_made_of_two_tokens(start, folder_of, reference_of, family):
    reference = reference_of(family)
    overrides = {"classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": True}
    overrides["architectures"] = [type(reference.model).__name__.replace("CausalLM", "SequenceClassification")]
    with start(family, hf_overrides=overrides, chat_template=SCORE_TEMPLATE) as llm:
        tokenizer = llm.get_tokenizer()
        no, yes = tokenizer.convert_tokens_to_ids(["n", "y"])
        before, after = (tokenizer.encode(text, add_special_tokens=False) for text in templated("q", "|").split("|"))
        rows = reference.random_rows(7)
        for document, part in (("n", [no]), (rows, rows)):
            expected = reference.logits(reference.rows(before, part, after))[-1, [no, yes]].softmax(0)[1]
            assert_close(llm.score("q", document)[0].outputs.score, expected)
        reference.assert_same(llm.generate(IDS, greedy())[0], reference.embed(IDS))


def test_qwen3_reranker_with_its_published_options_and_prompt(start, reference_of):
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "is_original_qwen3_reranker": True}
    overrides |= {"classifier_from_token": ["n", "y"], "max_position_embeddings": 512}
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a '
        "web search query, retrieve relevant passages that answer the query\n<Query>: q\n<Document>: d<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    template = ROOT / "configs/qwen3-reranker.jinja"
    with start("qwen3", runner="pooling", hf_overrides=overrides, chat_template=template) as llm:
        ids = llm.get_tokenizer().encode(prompt, add_special_tokens=False)
        labels = llm.get_tokenizer().convert_tokens_to_ids(["n", "y"])
        [output] = llm.score("q", "d")
    reference = reference_of("qwen3")
    assert output.prompt_token_ids == ids
    assert_close(output.outputs.score, reference.logits(reference.embed(ids))[-1, labels].softmax(0)[1])


def test_a_label_for_each_token_follows_an_update_and_an_adapter(start, folder_of, tmp_path):
    model = Reference(folder_of("llama")).model
    overrides = {"classifier_from_token": [70, 3], "method": "no_post_processing"}
    with start(hf_overrides=overrides, enable_lora=True) as llm:
        adapted = with_lora(Reference(folder_of("llama")).model, tmp_path, target_modules=["q_proj", "lm_head"])
        found = data_of(llm, IDS, lora_request=LoRARequest("a", 1, str(tmp_path)))
        assert_close(found, logits_of(adapted, IDS)[-1, [70, 3]])
        model.lm_head.weight *= -1
        llm.update_weights({"lm_head.weight": model.lm_head.weight})
        assert_close(data_of(llm, IDS, None), logits_of(model, IDS)[-1, [70, 3]].softmax(0))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"classifier_from_token": "yes"}, "must be a list of tokens"),
        ({"classifier_from_token": ["no", "y"]}, "'no', which is no single token"),
        ({"classifier_from_token": [300]}, "300, which is no single token"),
        ({"classifier_from_token": ["y"], "method": "from_2_way_softmax"}, "needs two tokens"),
        ({"classifier_from_token": ["y"], "method": "mean"}, "method 'mean'"),
    ],
)
def test_bad_tokens_are_refused(start, overrides, message):
    with pytest.raises(ValueError, match=message):
        start(hf_overrides=overrides)


def test_a_cross_encoder_folder_gives_its_tokens_its_instruction_and_its_activation(start, tmp_path):
    reference = Reference(tiny.save_model("llama", tmp_path))
    tiny.save_tokenizer(tmp_path)
    (tmp_path / "1_LogitScore").mkdir()
    modules = [{"path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"}]
    modules += [{"path": "1_LogitScore", "type": "sentence_transformers.cross_encoder.modules.LogitScore"}]
    config = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    files = {
        "modules.json": modules,
        "sentence_bert_config.json": {"modality_config": {"message": {}}},
        "1_LogitScore/config.json": {"true_token_id": 70, "false_token_id": 3},
        "config_sentence_transformers.json": config | {"prompts": {"query": "sort"}, "default_prompt_name": "query"},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with start(tmp_path) as llm:
        ids = llm.get_tokenizer().encode("<s>system:sort</s><s>query:q</s><s>document:d</s>", add_special_tokens=False)
        logits = reference.logits(reference.embed(ids))[-1]
        assert_close(llm.score("q", "d")[0].outputs.score, logits[70] - logits[3])

    (tmp_path / "modules.json").write_text(json.dumps([*modules, {"path": "", "type": "mine.Scale"}]))
    with start(tmp_path, runner="pooling") as llm, pytest.raises(InputError, match="LogitScore, mine.Scale; expected"):
        llm.score("q", "d")


def with_lora(model, folder, **options):
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, **options))
    for tensor in adapted.parameters():
        if tensor.requires_grad:
            tensor.data.normal_(0, 0.2)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.requires_grad_(False).eval()


@pytest.mark.parametrize(
    "options",
    [{"task_type": "SEQ_CLS", "target_modules": ["q_proj"]}, {"target_modules": ["q_proj", "score"]}],
    ids=["a copy", "LoRA"],
)
def test_an_adapter_changes_the_head(start, tmp_path, options):
    model = save_classifier(tmp_path / "model", id2label=LABELS)
    of_base = logits_of(model, IDS)
    adapted = with_lora(model, tmp_path / "adapter", **options)
    with start(tmp_path / "model", enable_lora=True) as llm:
        llm.load_lora_adapter("live", adapted)
        loras = [LoRARequest("saved", 1, str(tmp_path / "adapter")), None, LoRARequest("live")]
        outputs = llm.encode([IDS] * 3, LOGITS, lora_request=loras)
    expected = logits_of(adapted, IDS)
    assert_close([output.outputs.data for output in outputs], torch.stack([expected, of_base, expected]))

    adapted.save_pretrained(tmp_path / "model")  # An adapter beside the weights is merged into them.
    with start(tmp_path / "model") as llm:
        assert_close(data_of(llm, IDS), expected)


def test_an_adapter_brings_a_head_to_a_model_that_generates(start, folder_of, tmp_path):
    model = SEQUENCE.from_pretrained(folder_of("llama"), num_labels=3)
    adapted = with_lora(model, tmp_path, task_type="SEQ_CLS", target_modules=["q_proj"])
    lora = LoRARequest("a", 1, str(tmp_path))
    with start(enable_lora=True, convert="classify", hf_overrides={"num_labels": 3}) as llm:
        assert_close(data_of(llm, IDS, lora_request=lora), logits_of(adapted, IDS))
        with pytest.raises(InputError, match="lacks the tensor score.weight; name an adapter"):
            llm.classify(IDS)
    with start(enable_lora=True) as llm, pytest.raises(InputError, match="It holds base_model.model.score.weight"):
        llm.generate(IDS, lora_request=lora)


def test_an_update_from_a_folder_replaces_the_head(start, tmp_path):
    save_classifier(tmp_path / "old", id2label=LABELS)
    newer = save_classifier(tmp_path / "new", id2label=LABELS, seed=1)
    with start(tmp_path / "old") as llm:
        llm.update_weights(tmp_path / "new")
        assert_close(data_of(llm, IDS), logits_of(newer, IDS))


def test_a_recurrent_model_computes_the_query_at_most_twice(start, tmp_path):
    """Its state is kept only where a second prompt has shown that it pays."""
    model = save_classifier(tmp_path, "qwen3.5", num_labels=1)
    query = list(range(100, 131))
    documents = [[token, 5, 6] for token in range(10)]
    with start(tmp_path) as llm:
        outputs = llm.score(query, documents, pooling_params=LOGITS)
    expected = [logits_of(model, output.prompt_token_ids).item() for output in outputs]
    assert_close([output.outputs.score for output in outputs], expected)
    assert sum(output.num_cached_tokens < 28 for output in outputs) <= 2


def test_pictures_are_classified_and_ranked(start, tmp_path):
    reference = tiny_vision.VisionReference(tiny_vision.save_model("idefics3", tmp_path))
    head = add_head(tmp_path, "Idefics3ForSequenceClassification", torch.nn.Linear(HIDDEN, 1, bias=False))
    picture = tiny_vision.picture(24, 20)

    def expected(text):
        output = reference.forward(reference.inputs(text, [picture]), output_hidden_states=True)
        return head(output.hidden_states[-1][0, -1])

    with start(tmp_path, hf_overrides={"num_labels": 1}, **VISION) as llm:
        assert_close(
            data_of(llm, {"prompt": "A <image>?", "multi_modal_data": {"image": picture}}), expected("A <image>?")
        )
        [output] = llm.score("q", {"content": ["x", picture]}, chat_template=SCORE_TEMPLATE, pooling_params=LOGITS)
        assert_close([output.outputs.score], expected(templated("q", "x<image>")))


def test_a_clip_is_ranked(start, audio_folder_of):
    folder = audio_folder_of("qwen2-audio")
    samples = tiny_audio.clip(0.5)
    text = f"q{tiny_audio.PLACEHOLDERS['qwen2-audio']}"
    ids, logits = tiny_audio.reference_for("qwen2-audio", folder).ids_and_logits(text, [samples], [])
    document = {"content": [{"type": "audio", "audio": (samples, tiny_audio.RATE)}]}
    with start(folder, max_model_len=400, hf_overrides={"classifier_from_token": [3, 70]}) as llm:
        [output] = llm.score("q", document, pooling_params=LOGITS)
    assert output.prompt_token_ids == list(ids)
    assert_close(output.outputs.score, logits[-1, 70] - logits[-1, 3])


def test_a_video_is_ranked(start, video_folder_of, tmp_path):
    folder = video_folder_of("qwen3-vl")
    clip = tmp_path / "clip.mp4"
    clip.write_bytes(video_files.write(video_files.moving(12), fps=4))
    reference = VideoReference(folder)
    inputs = reference.inputs("q<start><|video|><end>", [clip])
    logprobs = reference.logprobs(inputs)[-1]
    with start(folder, max_model_len=400, hf_overrides={"classifier_from_token": [3, 70]}) as llm:
        for video in ({"type": "video", "video": clip}, *llm.encode_videos(clip)):
            [output] = llm.score("q", {"content": [video]}, pooling_params=LOGITS)
            assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
            assert_close(output.outputs.score, logprobs[70] - logprobs[3])
