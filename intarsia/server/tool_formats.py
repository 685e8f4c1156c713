"""How each family of models writes a tool call, and the llguidance grammars that force that format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from intarsia.serving.intake.grammar import literal
from intarsia.serving.tokenizer import Tokenizer

_JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class FunctionSchema(NamedTuple):
    parameters: dict[str, Any] | None
    # If it is not strict, the keywords that llguidance cannot enforce are ignored.
    is_strict: bool


FunctionSchemas = Mapping[str, FunctionSchema]  # by the function's name


@dataclass(frozen=True)
class ToolFormat:
    """A call is a JSON object between two tags. In a format without tags, the calls must be the whole answer."""

    start_tag: str
    end_tag: str
    arguments_key: str
    separator: str  # between two calls

    def calls_only_grammar(self, schemas: FunctionSchemas, allow_parallel: bool, tokenizer: Tokenizer) -> str:
        """A grammar for an output that has nothing but calls."""
        start_rule = "call"
        if allow_parallel:
            start_rule += f" ({literal(self.separator)} call)*"
        return self._grammar(start_rule, schemas, tokenizer)

    def text_and_calls_grammar(self, schemas: FunctionSchemas, tokenizer: Tokenizer) -> str | None:
        """A grammar for free text in which each call fits its schema. None unless the start tag is an added token."""
        start_token = tokenizer.backend.token_to_id(self.start_tag)
        if start_token not in tokenizer.added:
            return None
        any_other_token = f"<[^{start_token}]>"
        return self._grammar(f"({any_other_token} | call)*", schemas, tokenizer)

    def _grammar(self, start_rule: str, schemas: FunctionSchemas, tokenizer: Tokenizer) -> str:
        alternatives = []
        argument_rules = []
        for index, (name, schema) in enumerate(schemas.items()):
            prefix = f'{{"name": {json.dumps(name)}, {json.dumps(self.arguments_key)}: '
            alternatives.append(f'{literal(prefix)} arguments{index} "}}"')
            argument_rules.append(f"arguments{index}: %json {json.dumps(_arguments_schema(schema))}")

        call_rule = f"({' | '.join(alternatives)})"
        if self.start_tag:
            start_tag = _tag_terminal(self.start_tag, tokenizer)
            end_tag = _tag_terminal(self.end_tag, tokenizer)
            call_rule = f'{start_tag} "\\n" {call_rule} "\\n" {end_tag}'
        return "\n".join(["%llguidance {}", f"start: {start_rule}", f"call: {call_rule}", *argument_rules])


# By the value of --tool-call-parser.
TOOL_FORMATS = {
    "hermes": ToolFormat(start_tag="<tool_call>", end_tag="</tool_call>", arguments_key="arguments", separator="\n"),
    "llama3_json": ToolFormat(start_tag="", end_tag="", arguments_key="parameters", separator="; "),
}


def _arguments_schema(schema: FunctionSchema) -> dict[str, Any]:
    options = _JSON_SPACING | {"lenient": not schema.is_strict}
    parameters = schema.parameters or {"additionalProperties": False}
    return {"type": "object", "x-guidance": options} | parameters


def _tag_terminal(tag: str, tokenizer: Tokenizer) -> str:
    """In llguidance, no string matches a token that looks special, so an added token is named by its id."""
    token = tokenizer.backend.token_to_id(tag)
    if token in tokenizer.added:
        return f"<[{token}]>"
    return literal(tag)
