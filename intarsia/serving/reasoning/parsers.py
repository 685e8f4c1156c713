"""Maps the values of --reasoning-parser to their formats."""

from dataclasses import replace

from intarsia.serving.reasoning.answer_tags import AnswerUnwrapper
from intarsia.serving.reasoning.harmony import CHANNEL, HARMONY, Harmony
from intarsia.serving.reasoning.spelled import SpelledThinking
from intarsia.serving.reasoning.thinking import THINK_TAGS, CallTags, ReasoningFormat, Split, Splitter, State, Thinking
from intarsia.serving.tokenizer.tokenizer import Tokenizer

_COHERE = ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>")
_NEMOTRON = replace(THINK_TAGS, may_stand_in_for_content=True)

REASONING_FORMATS = {
    "cohere_command3": replace(_COHERE, answer_tags=("<|START_RESPONSE|>", "<|END_RESPONSE|>")),
    "cohere_command4": replace(_COHERE, answer_tags=("<|START_TEXT|>", "<|END_TEXT|>")),
    "deepseek_r1": THINK_TAGS,
    "deepseek_v3": THINK_TAGS,
    "ernie45": replace(THINK_TAGS, answer_tags=("<response>", "</response>")),
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought\n", may_recur=True),
    "glm45": THINK_TAGS,
    "glm47": THINK_TAGS,
    "granite_thinking_parser": _NEMOTRON,
    "hunyuan_a13b": replace(THINK_TAGS, may_be_spelled=True, answer_tags=("<answer>", "</answer>")),
    "kimi_k2": THINK_TAGS,
    "minimax_m2": THINK_TAGS,
    "minimax_m2_append_think": replace(THINK_TAGS, stays_in_content=True),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]", may_recur=True),
    "nemotron_v3": _NEMOTRON,
    "olmo3": replace(THINK_TAGS, may_be_spelled=True),
    "openai_gptoss": HARMONY,
    "poolside_v1": THINK_TAGS,
    "qwen3": THINK_TAGS,
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
}


def load_thinking(parser_name: str | None, model_type: str, tokenizer: Tokenizer | None) -> Thinking | None:
    if not parser_name:
        # As in vLLM, gpt-oss needs no flag: without its parser, every answer would begin with its reasoning.
        if model_type == "gpt_oss" and tokenizer and tokenizer.backend.token_to_id(CHANNEL) is not None:
            return Harmony(tokenizer)
        return None
    if tokenizer is None:
        raise ValueError("reasoning_parser needs a tokenizer, and none is loaded.")
    reasoning_format = REASONING_FORMATS[parser_name]
    if reasoning_format is HARMONY:
        return Harmony(tokenizer)
    if reasoning_format.may_be_spelled and tokenizer.backend.token_to_id(reasoning_format.end_tag) is None:
        return SpelledThinking(reasoning_format, tokenizer)
    return Thinking(reasoning_format, tokenizer)


def new_splitter(thinking: Thinking, state: State, call_tags: CallTags) -> Splitter:
    """Returns the splitter for one output, which begins in this state."""
    reasoning_format = thinking.format
    if reasoning_format.stays_in_content:
        return _Unsplit(reasoning_format.start_tag if state == "thinking" else "")
    splitter = thinking.splitter(state, call_tags)
    if reasoning_format.answer_tags:
        start_tag, end_tag = reasoning_format.answer_tags
        return AnswerUnwrapper(splitter, start_tag, end_tag, call_tags.start)
    return splitter


class _Unsplit:
    """Gives all of an output as the answer, after the start tag that the prompt has in its place."""

    def __init__(self, start_tag: str) -> None:
        self._start_tag = start_tag

    def feed(self, text: str, is_last: bool) -> Split:
        answer = self._start_tag + text
        self._start_tag = ""
        return Split("", answer)
