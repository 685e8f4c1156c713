"""Checks classifiers and rerankers against transformers: in Python, over HTTP, in a batch and in a table."""

import asyncio
import base64
import json
from contextlib import closing
from dataclasses import replace

import httpx
import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from tokenizers import processors
from tqdm import tqdm

from intarsia import InputError, PoolerConfig, PoolingParams, TableStage, load_differentiable
from intarsia.client import encode_rows
from intarsia.server.batch.fingerprint import RunIdentity
from intarsia.server.batch.input_file import read_lines
from intarsia.server.batch.results import Results
from intarsia.server.batch.runner import BatchRunner
from intarsia.server.settings import Settings
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.config.pooler import read_pooler_config
from intarsia.serving.entrypoints.pooling.classifier import Classifier
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from tests.support.serving import as_async, serve_in_thread, wait_for
from tests.support.tiny import BOS, EOS, PAD
from tests.support.tiny_heads import (
    SCORE_TEMPLATE,
    assert_close,
    logits_of,
    random_rows,
    rows_of,
    save_classifier,
    templated,
)

IDS = list(range(20, 41))
QUERY = "Which of these animals purrs?"
DOCUMENTS = ["A cat.", "Dogs bark.", "No.", "Cows and hens"]
LOGITS = PoolingParams(use_activation=False)
WITHOUT_SYSTEM = SCORE_TEMPLATE.partition("\n")[2]
SETTINGS = Settings(["tiny"], trust_request_chat_template=True, enable_prompt_tokens_details=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reranker")


@pytest.fixture(scope="module")
def model(folder):
    return save_classifier(folder, id2label={0: "fits"}, pad_token_id=PAD)


@pytest.fixture(scope="module")
def tokenizer(folder, model):
    """It has special tokens before, between and after a pair."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    specials = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A </s> <s> $B </s>", specials
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture(scope="module")
def shared_reranker(start, folder, tokenizer):
    with start(folder) as llm:
        yield llm


@pytest.fixture
def reranker(shared_reranker):
    shared_reranker.reset_prefix_cache()
    return shared_reranker


@pytest.fixture(scope="module")
def post(shared_reranker):
    with serve_in_thread(shared_reranker._service, SETTINGS) as url, httpx.Client(base_url=url, timeout=60) as client:
        yield client.post


@pytest.fixture
def configure(monkeypatch):
    """Gives a running engine another `pooler_config`, or other abilities."""

    def configure(llm, pooler_config=None, **abilities):
        changed = replace(llm._service.abilities, defaults=read_pooler_config(pooler_config), **abilities)
        monkeypatch.setattr(llm._service, "abilities", changed)
        return llm

    return configure


@pytest.fixture(scope="module")
def expected_scores(model, tokenizer):
    return [logits_of(model, tokenizer.encode(QUERY, document)).sigmoid().item() for document in DOCUMENTS]


def probs_of(outputs):
    return [output.outputs.probs for output in outputs]


def scores_of(outputs):
    return [output.outputs.score for output in outputs]


def logits_by_position(model, ids):
    return model.score(model.model(torch.tensor([ids])).last_hidden_state[0])


def test_ids_rows_and_a_chat_are_classified(reranker, model, tokenizer):
    rows = random_rows(model, 19)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    of_chat = tokenizer.apply_chat_template(chat, return_dict=False)
    expected = torch.stack([logits_of(model, *parts) for parts in ([IDS], [rows], [IDS, rows, [7]], [of_chat])])
    prompts = [IDS, {"prompt_embeds": rows}, {"prompt_parts": [IDS, rows, [7]]}, chat]
    assert_close(probs_of(reranker.classify(prompts, pooling_params=LOGITS)), expected)
    assert_close(probs_of(reranker.classify(iter(prompts))), expected.sigmoid())
    [alone] = reranker.classify(chat)
    assert (alone.outputs.label, alone.outputs.num_classes, alone.prompt_token_ids) == ("fits", 1, of_chat)


@pytest.mark.parametrize("ids", [[*IDS, PAD], [5, PAD, 6, *[PAD] * 30], [PAD] * 3], ids=["one", "chunks", "all"])
def test_the_last_position_that_is_no_padding_is_scored(reranker, model, ids):
    for _ in range(2):  # The second time, the prefix cache holds positions past the one that is wanted.
        assert_close(probs_of(reranker.classify(ids, pooling_params=LOGITS))[0], logits_of(model, ids))


def test_a_row_is_no_padding_even_with_the_pad_id(reranker, model):
    ids = [*IDS, PAD, PAD]
    rows = rows_of(model, ids)
    [output] = reranker.classify({"prompt_embeds": rows, "prompt_token_ids": ids}, pooling_params=LOGITS)
    assert_close(output.outputs.probs, logits_of(model, rows))
    assert abs(logits_of(model, rows) - logits_of(model, ids)) > 0.01


def test_each_position_or_each_step_is_scored(reranker, model):
    ids = [*IDS, 9, *IDS[:5], 9, 3]
    expected = logits_by_position(model, ids)
    options = [LOGITS, PoolingParams(step_tag_id=9)]
    every, steps = reranker.encode([ids, ids], options, pooling_task="token_classify")
    assert_close(every.outputs.data, expected)
    assert_close(steps.outputs.data, expected[[21, 27]].sigmoid())
    with pytest.raises(InputError, match="none of its ids is the step_tag_id 9"):
        reranker.encode(IDS, PoolingParams(step_tag_id=9, task="token_classify"))


def test_the_pooler_config_is_obeyed(reranker, model, configure):
    logits = logits_by_position(model, IDS)
    for config, expected in [
        ({"pooling_type": "MEAN", "use_activation": False}, logits.mean(0)),
        ({"seq_pooling_type": "CLS"}, logits[0].sigmoid()),
        ({"logit_mean": 0.5, "logit_sigma": 2}, ((logits[-1] - 0.5) / 2).sigmoid()),
        ({"pooling_type": "STEP", "step_tag_id": IDS[3]}, logits[3:4].sigmoid()),
    ]:
        assert_close(configure(reranker, config).encode(IDS)[0].outputs.data, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooler_config": {"normalize": True}}, "pooler_config has normalize"),
        ({"pooler_config": {"pooling_type": "MAX"}}, "pooling_type 'MAX'"),
        ({"pooler_config": {"logit_sigma": 0}}, "logit_sigma"),
        ({"runner": "draft"}, "runner 'draft'"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        EngineConfig.from_arguments(model="a", **options)


def test_the_pooler_config_may_be_an_object():
    options = EngineConfig.from_arguments(model="a", pooler_config=PoolerConfig(pooling_type="MEAN"))
    assert read_pooler_config(options.pooler_config).seq_pooling_type == "MEAN"


def test_pairs_are_joined_as_the_tokenizer_joins_them(reranker, model, tokenizer, expected_scores):
    assert_close(scores_of(reranker.score(QUERY, DOCUMENTS)), expected_scores)
    rows = random_rows(model, 6)
    of_rows, of_parts = reranker.score([rows, IDS], [[5, 6], {"content": [rows, [7]]}], pooling_params=LOGITS)
    assert_close([of_rows.outputs.score], logits_of(model, [BOS], rows, [EOS, BOS, 5, 6, EOS]))
    assert_close([of_parts.outputs.score], logits_of(model, [BOS, *IDS, EOS, BOS], rows, [7, EOS]))
    [cut] = reranker.score([5], rows, tokenization_kwargs={"truncate_prompt_tokens": 7})
    assert cut.prompt_token_ids == [BOS, 5, EOS, BOS, 0, 0, EOS]


@pytest.mark.parametrize("side", ["left", "right"])
def test_two_texts_are_cut_as_the_tokenizer_cuts_them(reranker, tokenizer, monkeypatch, side):
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    pairs = [("a", QUERY), (QUERY, "ab"), (QUERY, QUERY[::-1]), (QUERY, QUERY[2:]), ("a", "b")]
    options = {"truncate_prompt_tokens": 13, "truncation_side": side}
    outputs = reranker.score(*zip(*pairs, strict=True), tokenization_kwargs=options)
    expected = [tokenizer.encode(*pair, truncation=True, max_length=13) for pair in pairs]
    assert [output.prompt_token_ids for output in outputs] == expected


def test_a_score_template_takes_rows_and_an_instruction_and_keeps_its_ending(reranker, model, tokenizer):
    def ids_of(text):
        return tokenizer.encode(text, add_special_tokens=False)

    def score(*pair, **options):
        return reranker.score(*pair, chat_template=SCORE_TEMPLATE, pooling_params=LOGITS, **options)

    assert_close(scores_of(score("q", "d", instruction="sort")), logits_of(model, ids_of(templated("q", "d", "sort"))))
    rows = random_rows(model, 5)
    before, after = map(ids_of, templated("q", "x|y").split("|"))
    assert_close(scores_of(score("q", {"content": ["x", rows, "y"]})), logits_of(model, before, rows, after))
    [cut] = score("q", QUERY, tokenization_kwargs={"truncate_prompt_tokens": len(ids_of(templated("q", "Whi")))})
    assert cut.prompt_token_ids == ids_of(templated("q", "Whi"))


@pytest.mark.parametrize("is_rows", [False, True], ids=["text", "rows"])
def test_many_documents_compute_their_query_once(reranker, model, is_rows):
    query = random_rows(model, len(QUERY)) if is_rows else QUERY
    outputs = reranker.score(query, [f"{letter} is it" for letter in "abcdefghij"])
    shared = 1 + len(QUERY) + 2  # The special tokens around the query count, and the 32 positions fill their pages.
    assert sorted(output.num_cached_tokens for output in outputs) == [0] + [shared] * 9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a"), "has a head for scores and none for tokens"),
        (lambda llm: llm.session("a").logits, "cannot generate"),
        (lambda llm: llm.session("a").generate(), "cannot generate"),
        (lambda llm: llm.score(["a", "b"], ["c"]), "2 queries and 1 documents"),
        (lambda llm: llm.score("a", []), "data_2 is empty"),
        (lambda llm: llm.score("a", ["b", None]), r"data_2\[1\] is missing"),
        (lambda llm: llm.score("a", {"prompt": "b", "cache_salt": "c"}), "data_2 has several keys"),
        (lambda llm: llm.score("a", "b", instruction="c"), "the model has no score template"),
        (lambda llm: llm.score("a", "b", instruction=["c"]), "instruction must be text"),
        (lambda llm: llm.score("a", "b", chat_template_kwargs="c"), "must be a dict"),
        (lambda llm: llm.score("a", [5], chat_template=SCORE_TEMPLATE), "data_2 has token ids"),
        (lambda llm: llm.score("a", "b", chat_template="{{ messages[0].content }}"), "leaves out"),
        (
            lambda llm: llm.score("a", "b", chat_template=WITHOUT_SYSTEM, instruction="c"),
            "leaves out",
        ),
        (lambda llm: llm.classify("a", pooling_params=PoolingParams(dimensions=1)), "dimensions goes with"),
        (lambda llm: llm.classify("a", pooling_params=PoolingParams(task="embed")), "task of pooling_params"),
        (lambda llm: llm.classify(["a", "b"], pooling_params=[LOGITS]), "one for each"),
        (lambda llm: llm.encode("a", pooling_task="reward"), "must be one of embed, classify"),
    ],
)
def test_a_bad_call_is_refused(reranker, call, message):
    with pytest.raises(InputError, match=message):
        call(reranker)


def test_a_classifier_gives_no_logits_to_train_against(start, folder, tokenizer):
    with pytest.raises(ValueError, match="none for tokens"):
        load_differentiable(folder)
    with pytest.raises(ValueError, match="cannot generate.*Leave out runner"):
        start(folder, runner="generate")


def test_an_update_replaces_the_head_for_the_requests_that_run_after_it(reranker, model):
    service = reranker._service
    classifier = Classifier(service)
    early, late = service.prepare([IDS, IDS], classifier.params, classifier.tokenization(Tokenization()))
    for index, generation in enumerate([early, late]):
        classifier.watch(generation, index, LOGITS)

    def run(generation):
        service.submit([generation], lambda place: None)
        wait_for(lambda: generation.requests[0].finish_reason)

    run(early)
    try:
        reranker.update_weights({"score.weight": -2 * model.score.weight})
        run(late)
        assert_close(classifier.result(early.poll(), 0, LOGITS), logits_of(model, IDS))
        assert_close(classifier.result(late.poll(), 1, LOGITS), -2 * logits_of(model, IDS))
        with pytest.raises(InputError, match="score.weight has NaN"):
            reranker.update_weights({"score.weight": model.score.weight * np.nan})
    finally:
        reranker.update_weights(model)
    assert_close(probs_of(reranker.classify(IDS, pooling_params=LOGITS))[0], logits_of(model, IDS))


def test_the_async_engine_encodes(reranker, model):
    async def encode(*arguments):
        return [output async for output in as_async(reranker).encode(*arguments)]

    [output] = asyncio.run(encode([*IDS, PAD], LOGITS, "mine"))
    assert (output.request_id, output.finished) == ("mine", True)
    assert_close(output.outputs.data, logits_of(model, IDS))


def test_the_routes_to_classify_and_to_pool(post, model):
    rows = random_rows(model, 7)
    answer = post("/classify", json={"input": [IDS], "prompt_embeds": encode_rows(rows)}).json()
    expected = [logits_of(model, part).sigmoid().tolist() for part in (rows, IDS)]
    assert answer["data"] == [
        {"index": index, "label": "fits", "probs": pytest.approx(probs, abs=2e-4), "num_classes": 1}
        for index, probs in enumerate(expected)
    ]
    assert answer["usage"]["prompt_tokens"] == len(rows) + len(IDS)

    body = {"input": IDS, "task": "token_classify", "use_activation": False}
    [as_lists] = post("/pooling", json=body).json()["data"]
    [as_text] = post("/pooling", json=body | {"encoding_format": "base64"}).json()["data"]
    assert_close(as_lists["data"], logits_by_position(model, IDS))
    assert_close(np.frombuffer(base64.b64decode(as_text["data"]), "<f4"), logits_by_position(model, IDS)[:, 0])
    assert_close(post("/pooling", json={"input": IDS}).json()["data"][0]["data"], expected[1])


@pytest.mark.parametrize(
    ("path", "names"),
    [("/score", "queries documents"), ("/v1/score", "text_1 text_2"), ("/score", "data_1 data_2")],
)
def test_the_route_to_score(post, expected_scores, path, names):
    answer = post(path, json=dict(zip(names.split(), [QUERY, DOCUMENTS], strict=True)))
    assert "x-ignored-fields" not in answer.headers
    assert answer.json()["data"] == [
        {"index": index, "object": "score", "score": pytest.approx(score, abs=2e-4)}
        for index, score in enumerate(expected_scores)
    ]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_the_route_to_rerank(post, expected_scores, path):
    results = post(path, json={"query": QUERY, "documents": DOCUMENTS, "top_n": 3}).json()["results"]
    best = np.argsort(expected_scores)[::-1][:3].tolist()
    assert best != sorted(best)
    assert [(one["index"], one["document"]["text"]) for one in results] == [(at, DOCUMENTS[at]) for at in best]
    assert_close([one["relevance_score"] for one in results], [expected_scores[at] for at in best])


def test_a_document_of_rows_as_base64_or_as_an_attachment(post, model):
    rows = random_rows(model, 30)
    text = encode_rows(rows)
    expected = logits_of(model, [BOS, 5, EOS, BOS], rows, [EOS])

    def body(data):
        document = {"content": [{"type": "prompt_embeds", "data": data}]}
        return {"query": [5], "documents": [document], "use_activation": False}

    files = {"request": json.dumps(body("attachment:a")), "a": base64.b64decode(text)}
    for answer in (post("/rerank", json=body(text)), post("/rerank", files=files)):
        [result] = answer.json()["results"]
        assert_close([result["relevance_score"]], expected)
        assert result["document"] == {"text": None, "multi_modal": [{"type": "prompt_embeds"}]}


def test_a_route_cuts_each_side_and_takes_a_template(post, model, tokenizer):
    body = {"query": QUERY, "documents": DOCUMENTS[1], "max_tokens_per_query": 5, "max_tokens_per_doc": 4}
    body |= {"chat_template": SCORE_TEMPLATE, "instruction": "sort", "return_documents": False}
    expected = logits_of(model, tokenizer.encode(templated("Which", "Dogs", "sort"), add_special_tokens=False))
    [result] = post("/rerank", json=body).json()["results"]
    assert result == {"index": 0, "relevance_score": pytest.approx(expected.sigmoid().item(), abs=2e-4)}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", {"prompt": "a"}, "model"),
        ("/generative_scoring", {"query": "a", "items": ["b"], "label_token_ids": [1]}, "model"),
        ("/score", {"queries": "a"}, "documents"),
        ("/score", {"queries": "a", "text_1": "a", "documents": "b"}, "queries"),
        ("/score", {"queries": "a", "documents": ["b"] * 1025}, "documents"),
        ("/rerank", {"query": ["a", "b"], "documents": ["c"]}, "query"),
        ("/rerank", {"query": "a" * 2**17, "documents": ["c"] * 1000}, "query"),
        ("/rerank", {"query": [], "documents": ["c"]}, "query"),
        ("/rerank", {"query": "a", "documents": [{"text": "b"}]}, "documents"),
        ("/rerank", {"query": "a", "documents": [[5]], "max_tokens_per_doc": 1}, "max_tokens_per_doc"),
        ("/classify", {"input": "a", "activation": False}, "activation"),
        ("/pooling", {"input": "a", "task": "token_classify", "step_tag_id": 299}, "prompt"),
    ],
)
def test_a_bad_body_is_refused(post, path, body, param):
    answer = post(path, json=body)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)


def test_a_batch_has_lines_for_scores(reranker, model, expected_scores, tmp_path):
    bodies = {
        "/v1/score": {"queries": QUERY, "documents": DOCUMENTS},
        "/v2/rerank": {"query": QUERY, "documents": DOCUMENTS, "top_n": 1},
        "/classify": {"input": IDS},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items()]
    (tmp_path / "in").write_text("\n".join(lines))
    options = reranker._service.options
    digests = RunIdentity(options, SETTINGS).digests
    with closing(Results(tmp_path / "out")) as results:
        runner = BatchRunner(reranker._service, SETTINGS, results, digests)
        asyncio.run(runner.run(read_lines(tmp_path / "in"), tqdm(disable=True)))

    written = {line["custom_id"]: line for line in map(json.loads, (tmp_path / "out").read_text().splitlines())}
    scored, ranked, classified = (written[url]["response"]["body"] for url in bodies)
    assert_close([item["score"] for item in scored["data"]], expected_scores)
    assert [item["index"] for item in ranked["results"]] == [np.argmax(expected_scores)]
    assert_close(classified["data"][0]["probs"], logits_of(model, IDS).sigmoid())
    other = RunIdentity(replace(options, pooler_config={"use_activation": False}, chat_template="{{ a }}"), SETTINGS)
    outdated = {name for name, digest in written["/v1/score"]["fingerprint"].items() if other.digests[name] != digest}
    assert outdated == {"pooling", "chat"}


def stage_on(llm, task, **options):
    stage = TableStage("unread", pooling_task=task, **options)
    stage._service = llm._service
    return stage


def test_a_table_gets_scores_and_labels(reranker, model, expected_scores):
    table = pa.table({"query": [QUERY] * 5, "document": [*DOCUMENTS, None]})
    scored = stage_on(reranker, "score")(table)
    assert_close(scored["score"].to_pylist()[:4], expected_scores)
    assert scored["error"].to_pylist() == [None] * 4 + ["document is missing."]
    assert stage_on(reranker, "score")(scored).schema == scored.schema

    rows = random_rows(model, 5)
    table = pa.table({"prompt_embeds": [rows.tolist(), rows[:, 1:].tolist()]})
    good, bad = stage_on(reranker, "classify", pooling_params=LOGITS, keep=[])(table).to_pylist()
    assert_close(good.pop("probs"), logits_of(model, rows))
    assert good == {"label": "fits", "num_input_tokens": 5, "error": None}
    assert bad["probs"] is None and "47" in bad["error"]
    by_position = stage_on(reranker, "token_classify")(pa.table({"prompt_token_ids": [IDS]}))
    assert_close(by_position["token_probs"][0].as_py(), logits_by_position(model, IDS).sigmoid())


def test_a_model_without_a_head_scores_by_cosine_only_if_it_is_for_embeddings(llm, reference, configure):
    for call in (lambda: llm.classify("a"), lambda: llm.score("a", "b")):
        with pytest.raises(InputError, match="has no head for scores"):
            call()
    configure(llm, is_for_embeddings=True)
    rows = reference.random_rows(9)
    query, *documents = (torch.tensor(reference.states(reference.rows(part))[-1]) for part in (IDS, rows, [5, 6]))
    expected = [torch.cosine_similarity(query, document, 0).item() for document in documents]
    assert_close(scores_of(llm.score(IDS, [rows, [5, 6]])), expected)
    with serve_in_thread(llm._service, SETTINGS) as url:
        [result] = httpx.post(f"{url}/rerank", json={"query": IDS, "documents": [[5, 6]]}).json()["results"]
    assert_close(result["relevance_score"], expected[1])
    stage = stage_on(llm, "score", prompt=lambda record: (IDS, record["rows"]))
    scored = stage(pa.table({"rows": [rows[:, 1:].tolist(), rows.tolist()]})).to_pylist()
    assert (scored[0]["score"], scored[1]["num_input_tokens"]) == (None, len(IDS) + len(rows))
    assert_close(scored[1]["score"], expected[0])


def test_each_position_is_embedded_and_a_matryoshka_model_is_cut(llm, reference, configure):
    states = torch.tensor(reference.states(reference.embed(IDS)))
    unit = torch.nn.functional.normalize
    assert_close(llm.encode(IDS, pooling_task="token_embed")[0].outputs.data, unit(states))
    configure(llm, {"dimensions": 8, "pooling_type": "MEAN"}, matryoshka_dimensions=(4, 8))
    assert_close(llm.embed(IDS)[0].outputs.embedding, unit(states.mean(0)[:8], dim=0))
    options = PoolingParams(use_activation=False, dimensions=4, task="token_embed")
    assert_close(llm.encode(IDS, options)[0].outputs.data, states[:, :4])
    with pytest.raises(InputError, match="matryoshka_dimensions"):
        llm.embed(IDS, pooling_params=PoolingParams(dimensions=5))


def test_generative_scoring(llm, reference):
    rows = reference.random_rows(6)
    a, b = llm.get_tokenizer().encode("ab", add_special_tokens=False)
    items = ["b", [5, 6], {"content": [{"type": "prompt_embeds", "data": encode_rows(rows)}]}]
    body = {"query": "a", "items": items, "label_token_ids": [70, 3, 200]}

    def logits_after(*parts):
        return reference.logits(reference.rows(*parts))[-1]

    with serve_in_thread(llm._service, SETTINGS) as url:
        answers = [
            httpx.post(f"{url}/generative_scoring", json=body | more).json()
            for more in ({}, {"apply_softmax": False, "item_first": True, "items": ["b"]}, {"label_token_ids": [300]})
        ]
    expected = [logits_after([BOS, a], item)[[70, 3, 200]].softmax(0)[0] for item in ([b], [5, 6], rows)]
    assert_close([item["score"] for item in answers[0]["data"]], expected)
    assert_close(np.log(answers[1]["data"][0]["score"]), logits_after([BOS, b, a]).log_softmax(0)[70])
    assert answers[0]["usage"]["completion_tokens"] == 3
    assert answers[2]["error"]["param"] == "label_token_ids"
