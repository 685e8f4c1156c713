"""Outputs in each family's format, and a tokenizer that has all their markers."""

from tests.support import tiny

SPECIAL_MARKERS = (
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
)


def save_tokenizer_with_markers(folder):
    """Its template gives the last message as it is, so that a test can write the end of the prompt."""
    return tiny.save_tokenizer(folder, SPECIAL_MARKERS, template="{{ messages[-1].content }}")


def cuts(text):
    """Whole, by character, and in two at every place."""
    return [[text], list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]


def qwen3_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def glm_call(name, **arguments):
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{pairs}</tool_call>"


def gemma_call(name, arguments=""):
    """A backtick stands for Gemma's quote."""
    return f"<|tool_call>call:{name}{{{arguments}}}<tool_call|>".replace("`", '<|"|>')


def lfm2_calls(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


def harmony_call(name, arguments):
    """From its channel on, and without the `<|call|>` that ends the output."""
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"
