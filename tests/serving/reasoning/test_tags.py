"""Reasoning tags that are spelled out, tags around the answer, and reasoning that stays in the content."""

import pytest
import tokenizers
import transformers

from intarsia.server.tool_parsers.formats import TOOL_FORMATS
from intarsia.serving.reasoning.parsers import load_thinking, new_splitter
from intarsia.serving.reasoning.thinking import CallTags
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from tests.support.model_outputs import cuts, parse, save_tokenizer_with_markers, turn

HERMES_CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
CALLS = [("f", "{}")]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    markers = ["<|START_THINKING|>", "<|END_THINKING|>", "<seed:think>", "</seed:think>"]
    return Tokenizer(save_tokenizer_with_markers(tmp_path_factory.mktemp("tokens"), markers))


@pytest.fixture(scope="module")
def spelling_tokenizer(tmp_path_factory):
    """It splits the tags as OLMo's and Hunyuan's do, and joins a tag's first and last characters with others."""
    merges = [("t", "h"), ("<", "th"), ("i", "n"), ("in", "k"), ("th", "ink"), ("<", "/"), (".", "</"), (">", "Ċ")]
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: at for at, symbol in enumerate(symbols)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    folder = tmp_path_factory.mktemp("spelling")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return Tokenizer(folder)


@pytest.mark.parametrize(
    ("name", "state", "text", "expected"),
    [
        ("seed_oss", "undecided", "<seed:think>a</seed:think>b", ("a", "b", [])),
        ("ernie45", "thinking", "a\n</think>\n\n<response>\nb\n\n</response>\n", ("a\n", "b\n", [])),
        ("ernie45", "thinking", "a</think>\nb</response>", ("a", "b</response>", [])),
        ("ernie45", "thinking", "a</think><response>\nb</response> c\n</resp", ("a", "b</response> c\n</resp", [])),
        (
            "ernie45",
            "thinking",
            "a</think><response><response></response></response>",
            ("a", "<response></response>", []),
        ),
        ("ernie45", "thinking", "a</think><response>b</response>\n<tool", ("a", "b</response>\n<tool", [])),
        ("ernie45", "thinking", "a</think><resp", ("a", "<resp", [])),
        ("ernie45", "thinking", f"a</think>\n<response>\nb\n</response>\n\n{HERMES_CALL}\n", ("a", "b", CALLS)),
        ("ernie45", "thinking", f"a</think>\n\n\n{HERMES_CALL}\n", ("a", "", CALLS)),
        ("hunyuan_a13b", "undecided", "<think>\na\n</think>\n<answer>\nb\n</answer>", ("\na\n", "b", [])),
        ("hunyuan_a13b", "answering", f"<answer>\n{turn('hunyuan_a13b')}\n</answer>", ("", "", CALLS)),
        ("cohere_command3", "thinking", "a<|END_THINKING|><|START_RESPONSE|>b<|END_RESPONSE|>", ("a", "b", [])),
        ("cohere_command4", "answering", "<|START_TEXT|>b<|END_TEXT|>" + turn("cohere_command3"), ("", "b", CALLS)),
        ("kimi_k2", "undecided", "<think>a" + turn("kimi_k2"), ("a", "", CALLS)),
        ("minimax_m2_append_think", "thinking", "a</think>\n" + turn("minimax_m2"), ("", "<think>a</think>", CALLS)),
        ("minimax_m2_append_think", "undecided", "<think>a</think>b", ("", "<think>a</think>b", [])),
    ],
)
def test_an_output_is_split_the_same_however_it_is_cut(tokenizer, name, state, text, expected):
    form = name.removesuffix("_append_think")
    thinking = load_thinking(name, "llama", tokenizer)
    call_tags = CallTags(TOOL_FORMATS[form].start_tag, TOOL_FORMATS[form].end_tag)
    for pieces in cuts(text):
        assert parse(pieces, form, new_splitter(thinking, state, call_tags)) == expected, pieces


def test_an_answer_streams_before_its_end_tag_comes(tokenizer):
    splitter = new_splitter(load_thinking("ernie45", "llama", tokenizer), "answering", CallTags())
    assert splitter.feed("<response>\na b\n", is_last=False).answer == "a b"
    assert splitter.feed("</response>\n", is_last=True).answer == ""


@pytest.mark.parametrize(
    ("prompt", "state"),
    [
        ("<s>assistant\n<think>", "thinking"),
        ("Assistant: <think>\n", "thinking"),
        ("<s><think>\nLet me see", "thinking"),
        ("<s><think>\n\n</think>\n", "answering"),
        ("<s><think>a</think>An answer.", "undecided"),
        ("<s>\n<think></s>", "undecided"),
        ("What is <think> good for?", "undecided"),
    ],
)
def test_spelled_tags_in_the_prompt_say_whether_the_model_is_thinking(spelling_tokenizer, prompt, state):
    thinking = load_thinking("olmo3", "olmo3", spelling_tokenizer)
    assert thinking.state_after(spelling_tokenizer.encode(prompt, add_special_tokens=False)) == state


@pytest.mark.parametrize("reasoning", ["a</think>", "a > b.</think>\n", "</thinking></think>\n"])
def test_a_spelled_end_tag_is_found_in_any_tokens(spelling_tokenizer, reasoning):
    reasoning_ids = spelling_tokenizer.encode(reasoning, add_special_tokens=False)
    answer_ids = spelling_tokenizer.encode("b</think>", add_special_tokens=False)
    thinking = load_thinking("olmo3", "olmo3", spelling_tokenizer)
    assert thinking.count_reasoning(reasoning_ids + answer_ids, is_open=True) == len(reasoning_ids)


def test_other_parsers_need_their_tags_as_tokens(spelling_tokenizer):
    with pytest.raises(ValueError, match="needs a tokenizer with the token <think>"):
        load_thinking("deepseek_r1", "llama", spelling_tokenizer)
