"""The grammars behind `tool_choice`, without a model."""

import json
import shutil
from typing import Literal

import numpy as np
import pydantic
import pytest
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from intarsia.server.tool_parsers.buffered_parser import BufferedToolParser
from intarsia.server.tool_parsers.chat_calls import calls_as_text
from intarsia.server.tool_parsers.formats import TOOL_FORMATS
from intarsia.server.tool_parsers.grammars.calls import calls_only_grammar, text_and_calls_grammar
from intarsia.server.tool_parsers.schemas import FunctionSchema
from intarsia.serving.inputs.chat.calls import Call
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError
from tests.support import tiny
from tests.support.model_outputs import (
    TURN_WRITERS,
    gemma_call,
    glm_call,
    lfm2_calls,
    qwen3_call,
    save_tokenizer_with_markers,
)

FORMS = ["qwen3_coder", "glm47", "gemma4", "lfm2", "mistral"]


class Node(pydantic.BaseModel, strict=True, extra="forbid"):
    flag: bool
    nodes: list["Node"] = pydantic.Field([], max_length=2)


class Arguments(pydantic.BaseModel, strict=True, extra="forbid"):
    count: int | None = pydantic.Field(None, ge=1, le=9)
    mode: Literal["a", "ab"]
    node: Node | None = None
    text: str = pydantic.Field(max_length=6)


SCHEMAS = {"f": FunctionSchema(Arguments.model_json_schema(), is_strict=True)}


@pytest.fixture(scope="module", params=[save_tokenizer_with_markers, tiny.save_tokenizer], ids=["tokens", "spelled"])
def tokenizer(request, tmp_path_factory):
    """Markers are single tokens in one, and ordinary text in the other."""
    return Tokenizer(request.param(tmp_path_factory.mktemp("tokenizer")))


def make_matcher(form, tokenizer, schemas=SCHEMAS):
    grammar = calls_only_grammar(TOOL_FORMATS[form], schemas, allow_parallel=True, tokenizer=tokenizer)
    return matcher_of(grammar, tokenizer)


def matcher_of(grammar, tokenizer):
    matcher = LLMatcher(LLTokenizer(tokenizer.backend.to_str(), tiny.VOCAB, [tiny.EOS]), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(matcher, tokenizer, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False)) and matcher.is_accepting()


def assert_random_outputs_fit(form, tokenizer, count):
    random = np.random.default_rng(0)
    fresh = make_matcher(form, tokenizer)
    for _ in range(count):
        matcher = fresh.deep_copy()
        ids = []
        while tiny.EOS not in ids:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            ids.append(int(random.choice(np.flatnonzero(mask))))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        text = tokenizer.backend.decode(ids[:-1], skip_special_tokens=False)
        content, calls = BufferedToolParser(TOOL_FORMATS[form], SCHEMAS, allow_parallel=True).feed(text, is_last=True)
        assert content == "" and calls
        for call in calls:
            Arguments.model_validate_json(call["function"]["arguments"])


@pytest.mark.parametrize("form", FORMS)
def test_whatever_the_grammar_allows_parses_and_fits_the_schema(form, tokenizer):
    assert_random_outputs_fit(form, tokenizer, count=8)


@pytest.fixture(scope="module")
def family_tokenizers(tmp_path_factory):
    """The markers of `TURN_WRITERS` are text in the first, special tokens in the next, and added in the last."""
    markers = {marker for form in TURN_WRITERS for marker in TOOL_FORMATS[form].markers}
    # DeepSeek's tags hold a token, and are none themselves. Phi's is ordinary text.
    markers -= {"<｜DSML｜function_calls>", "</｜DSML｜function_calls>", "functools["}
    spelled = tiny.save_tokenizer(tmp_path_factory.mktemp("spelled"))
    special = tiny.save_tokenizer(tmp_path_factory.mktemp("special"), sorted(markers))
    added = shutil.copytree(spelled, tmp_path_factory.mktemp("added"), dirs_exist_ok=True)
    backend = tokenizers.Tokenizer.from_file(str(added / "tokenizer.json"))
    backend.add_tokens(sorted(markers))
    backend.save(str(added / "tokenizer.json"))
    return [Tokenizer(folder) for folder in (spelled, special, added)]


def two_calls(count=3, mode="ab"):
    first = {"count": count, "mode": mode, "node": {"flag": True}, "text": " </a\n"}
    return [("f", first), ("f", {"mode": "a", "text": ""})]


@pytest.mark.parametrize("form", TURN_WRITERS)
def test_the_grammar_allows_a_turn_as_the_family_writes_it_and_nothing_unfit(form, family_tokenizers):
    write = TURN_WRITERS[form]
    for tokenizer in family_tokenizers:
        matcher = make_matcher(form, tokenizer)
        assert accepts(matcher, tokenizer, write(two_calls()))
        assert not accepts(matcher, tokenizer, write(two_calls(count=10)))
        assert not accepts(matcher, tokenizer, write(two_calls(mode="b")))
        assert_random_outputs_fit(form, tokenizer, count=3)


@pytest.mark.parametrize("form", ["deepseek_v32", "minimax_m2", "seed_oss"])
def test_a_string_of_any_length_ends_at_its_closing_tag(form, family_tokenizers):
    schemas = {"f": FunctionSchema({"properties": {"s": {"type": "string"}}})}
    text = TURN_WRITERS[form]([("f", {"s": "<parameters></a>"})])
    with_two_values = text.replace("</a>", text[text.index("</a>") :].splitlines()[0])
    for tokenizer in family_tokenizers:
        matcher = make_matcher(form, tokenizer, schemas)
        assert accepts(matcher, tokenizer, text)
        assert not accepts(matcher, tokenizer, with_two_values)


def test_strict_calls_that_share_a_start_token_may_follow_free_text(family_tokenizers):
    tokenizer = family_tokenizers[1]
    matcher = matcher_of(text_and_calls_grammar(TOOL_FORMATS["kimi_k2"], SCHEMAS, tokenizer), tokenizer)
    assert accepts(matcher, tokenizer, "Wait." + TURN_WRITERS["kimi_k2"](two_calls()))
    assert not accepts(matcher, tokenizer, "Wait." + TURN_WRITERS["kimi_k2"](two_calls(count=10)))


@pytest.mark.parametrize("form", TURN_WRITERS)
def test_earlier_calls_are_written_as_the_family_does(form):
    calls = [Call(name, arguments, number=number) for number, (name, arguments) in enumerate(two_calls())]
    assert calls_as_text(TOOL_FORMATS[form].syntax, calls) == TURN_WRITERS[form](two_calls())


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("qwen3_coder", qwen3_call("f", count=3, mode="ab", node='{"flag": true}', text=" <a>\n")),
        ("glm47", glm_call("f", count=3, mode="ab", text="")),
        ("gemma4", gemma_call("f", "count:3,mode:`ab`,node:{flag:true,nodes:[{flag:false}]},text:``")),
        ("lfm2", lfm2_calls('f(count=3, mode="ab", node=None, text="a")')),
    ],
)
def test_the_grammar_takes_a_call_as_the_family_writes_it(form, text, tokenizer):
    matcher = make_matcher(form, tokenizer)
    assert accepts(matcher, tokenizer, text)
    assert not accepts(matcher, tokenizer, text.replace("3", "10"))
    assert not accepts(matcher, tokenizer, text.replace("ab", "b"))


def test_mistral_follows_its_tokenizer(tokenizer):
    matcher = make_matcher("mistral", tokenizer, {"g": FunctionSchema(None)})
    has_args_token = tokenizer.backend.token_to_id("[ARGS]") is not None
    assert accepts(matcher, tokenizer, "[TOOL_CALLS]g[ARGS]{}") == has_args_token
    assert accepts(matcher, tokenizer, "[TOOL_CALLS]" + json.dumps([{"name": "g", "arguments": {}}])) != has_args_token


def test_a_schema_without_properties_takes_any_arguments(tokenizer):
    schemas = {"f": FunctionSchema({"type": "object"})}
    assert accepts(make_matcher("gemma4", tokenizer, schemas), tokenizer, gemma_call("f", "a:[1,{b:`c`}],d:null"))
    matcher = make_matcher("qwen3_coder", tokenizer, schemas)
    assert accepts(matcher, tokenizer, qwen3_call("f", a=1, b="c"))
    assert not accepts(matcher, tokenizer, qwen3_call("f", a="</parameter>"))


def test_what_cannot_be_enforced_or_read_is_refused(tokenizer):
    parameters = {"properties": {"s": {"type": "string", "pattern": "^a$"}}}
    lenient = make_matcher("glm47", tokenizer, {"f": FunctionSchema(parameters)})
    assert accepts(lenient, tokenizer, glm_call("f", s="b"))
    for schema, message in [
        (FunctionSchema(parameters, is_strict=True), "pattern cannot be enforced"),
        (FunctionSchema({"$ref": "#"}), "cycle"),
        (FunctionSchema({"properties": 5}), "parameters of f"),
    ]:
        with pytest.raises(InputError, match=message):
            make_matcher("glm47", tokenizer, {"f": schema})
