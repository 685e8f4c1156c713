"""Tests text as it streams, with tokens handed over one at a time as the engine would."""

import random

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers

from intarsia import RequestOutputKind, SamplingParams
from intarsia.serving.engine.request.constraints import LogitConstraints
from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.engine.request.request import Request
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.tokenizer.detokenizer import TextStream
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from tests.support import tiny


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return Tokenizer(tiny.save_tokenizer(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Makes a tokenizer like Llama 2's and Mistral's: ▁ is a space, dropped at the start, and bytes are a fallback."""
    symbols = ["▁", *"abcdefghijklmnopqrstuvwxyz", "▁w", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, [("▁", "w")], byte_fallback=True)
    tokenizer, folder = tokenizers.Tokenizer(model), tmp_path_factory.mktemp("pieces")
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return Tokenizer(folder)


@pytest.fixture(params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def stream(tokenizer, text, prompt="x", kind=RequestOutputKind.DELTA, **options):
    """Streams the tokens, and gives each output's only choice. `prompt=None` stands for one row."""
    ids = np.array([0] if prompt is None else tokenizer.encode(prompt), np.int32)
    params = SamplingParams(output_kind=kind, max_tokens=None, **options)
    request = Request(Prompt(ids, np.full(len(ids), prompt is not None)), params, LogitConstraints(params, 999), 99)
    generation, outputs = Generation("0", [request], tokenizer, lambda _: None), []
    for token in tokenizer.encode(text, False) if isinstance(text, str) else text:
        request.output_ids.append(token)
        outputs.append(generation.poll())
    request.finish_reason = "length"
    return [output.outputs[0] for output in [*outputs, generation.poll()] if output]


def joined(pieces):
    return "".join(piece.text for piece in pieces)


@pytest.mark.parametrize("prompt", ["hello", "日本語", "a😀😀", None])
@pytest.mark.parametrize("text", [" world 日本 😀é", "語😀 w", "x\ufffdy"])
def test_characters_come_whole_and_spaces_are_kept(tokenizer, prompt, text):
    pieces = stream(tokenizer, text, prompt)
    assert joined(pieces) == text
    assert [token for piece in pieces for token in piece.token_ids] == tokenizer.encode(text, False)


def test_a_character_is_sent_as_soon_as_it_is_whole(tokenizer):
    assert [piece.text for piece in stream(tokenizer, "é日a")] == ["", "é", "", "", "日", "a", ""]


def test_an_unfinished_character_at_the_end_is_marked(tokenizer):
    assert joined(stream(tokenizer, tokenizer.encode("aé", False)[:-1])) == "a\ufffd"


def test_random_bytes_decode_as_python_decodes_them(byte_level):
    draw = random.Random(0)
    for _ in range(200):
        ids = draw.choices(range(256), k=12)
        assert joined(stream(byte_level, ids)) == byte_level.backend.decode(ids)


def test_a_stray_byte_after_a_whole_character_loses_no_text(sentencepiece):
    ids = sentencepiece.encode("日", False)
    assert joined(stream(sentencepiece, [*ids, ids[0], *sentencepiece.encode("ab", False)])) == "日\ufffdab"


@pytest.mark.parametrize("include", [False, True])
def test_stop_strings_against_a_plain_search(tokenizer, include):
    draw = random.Random(0)
    for _ in range(200):
        text, *stops = ("".join(draw.choices("ab日", k=k)) for k in (12, 3, 4))
        ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
        pieces = stream(tokenizer, text, stop=stops, include_stop_str_in_output=include)
        if not ends:
            assert (joined(pieces), pieces[-1].finish_reason) == (text, "length")
            continue
        stop = max((stop for stop in stops if text[: ends[0]].endswith(stop)), key=len)
        assert joined(pieces) == text[: ends[0] - (0 if include else len(stop))]
        assert (pieces[-1].finish_reason, pieces[-1].stop_reason) == ("stop", stop)


def test_only_what_could_begin_a_stop_string_is_held_back(byte_level):
    assert [piece.text for piece in stream(byte_level, "xabyab", stop="abc")] == ["x", "", "", "aby", "", "", "ab"]


def test_output_kinds(byte_level):
    assert [piece.text for piece in stream(byte_level, "ab", kind=RequestOutputKind.CUMULATIVE)] == ["a", "ab", "ab"]
    assert [piece.text for piece in stream(byte_level, "ab", kind=RequestOutputKind.FINAL_ONLY)] == ["ab"]


def test_special_tokens(byte_level):
    assert joined(stream(byte_level, "a<s><s>b")) == "ab"
    assert joined(stream(byte_level, "a<s><s>b", skip_special_tokens=False)) == "a<s><s>b"


def test_spaces_between_special_tokens(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "x": 1}, "a"))  # It joins tokens with spaces.
    words.add_special_tokens(["<s>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    for spaced, text in [(True, " <s> <s>"), (False, " <s><s>")]:
        pieces = stream(Tokenizer(tmp_path), [2, 2], skip_special_tokens=False, spaces_between_special_tokens=spaced)
        assert joined(pieces) == text


def test_a_tokens_own_text_keeps_its_leading_space(sentencepiece):
    assert [sentencepiece.token_text(token) for token in sentencepiece.encode(" wa", False)] == [" w", "a"]


@pytest.mark.parametrize("cut", range(1, 4))
def test_a_character_that_the_prompt_began_is_finished(tokenizer, cut):
    before, character = tokenizer.encode("a日"), tokenizer.encode("😀", False)
    text = TextStream(tokenizer, before + character[:cut], skip_special=True)
    assert "".join(map(text.add, character[cut:] + tokenizer.encode(" w", False))) == "😀 w"


def test_bytes_that_never_make_a_character_are_not_held_for_long(byte_level):
    pieces = stream(byte_level, byte_level.encode("é", False)[1:] * 100)
    assert joined(pieces) == "\ufffd" * 100
    assert joined(pieces[:50])
