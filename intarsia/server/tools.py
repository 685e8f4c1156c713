"""Tool calls in a model's own format: finding them in its text, and a grammar that makes it write one."""

import json
import re
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from intarsia.serving.intake.grammar import literal
from intarsia.serving.reasoning import without_beginning_of
from intarsia.serving.tokenizer import Tokenizer

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([\w.\-]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_SPACED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# By function: its schema, and whether that is strict. If not, what llguidance cannot enforce is passed over.
Schemas = Mapping[str, tuple[Any, bool]]


@dataclass(frozen=True)
class ToolFormat:
    """A call is a JSON object between two tags. Without tags, calls are the whole answer."""

    opening: str
    closing: str
    arguments_key: str
    separator: str

    def grammar(self, schemas: Schemas, several: bool, tokenizer: Tokenizer) -> str:
        """For an output of nothing but calls."""
        return self._with_call("call" + f" ({literal(self.separator)} call)*" * several, schemas, tokenizer)

    def grammar_among_text(self, schemas: Schemas, tokenizer: Tokenizer) -> str | None:
        """For free text in which each call fits its schema. None unless a token of its own opens a call."""
        opening = tokenizer.backend.token_to_id(self.opening)
        if opening not in tokenizer.added:
            return None
        return self._with_call(f"(<[^{opening}]> | call)*", schemas, tokenizer)

    def _with_call(self, start: str, schemas: Schemas, tokenizer: Tokenizer) -> str:
        def tag(text: str) -> str:
            # llguidance lets no string match a token that looks special.
            token = tokenizer.backend.token_to_id(text)
            return f"<[{token}]>" if token in tokenizer.added else literal(text)

        calls, rules = [], []
        for number, (name, (schema, is_strict)) in enumerate(schemas.items()):
            head = json.dumps({"name": name, self.arguments_key: 0}).removesuffix("0}")
            calls.append(f'{literal(head)} arguments{number} "}}"')
            options = _SPACED | {"lenient": not is_strict}
            whole = {"type": "object", "x-guidance": options} | (schema or {"additionalProperties": False})
            rules.append(f"arguments{number}: %json {json.dumps(whole)}")
        call = f"({' | '.join(calls)})"
        call = f'{tag(self.opening)} "\\n" {call} "\\n" {tag(self.closing)}' if self.opening else call
        return "\n".join(["%llguidance {}", f"start: {start}", f"call: {call}", *rules])


FORMATS = {
    "hermes": ToolFormat("<tool_call>", "</tool_call>", "arguments", "\n"),
    "llama3_json": ToolFormat("", "", "parameters", "; "),
}


class ToolSplitter:
    """Splits text as it comes, and gives the same whole however it is cut. What turns out to be no call is content."""

    def __init__(self, form: ToolFormat, names: Collection[str], several: bool, is_forced: bool = False) -> None:
        self._form, self._names, self._several, self._is_forced = form, names, several, is_forced
        self.count = 0
        self._held, self._has_content = "", False
        self._call: _CallText | None = None

    def feed(self, text: str, is_last: bool) -> tuple[str, list[dict[str, Any]]]:
        """New content, and pieces of calls as a stream has them."""
        content, pieces = self._split(text, is_last)
        return "" if self._is_forced else content, pieces  # there, it could only be a call that was cut short

    def _split(self, text: str, is_last: bool) -> tuple[str, list[dict[str, Any]]]:
        content = ""
        pieces: list[dict[str, Any]] = []
        while True:
            if self._call is None:
                before, text = self._until_call(text, is_last)
                content += before
            if (call := self._call) is None:
                return content, pieces
            text, arguments = call.scan(text)
            is_over = call.is_whole or is_last
            if call.name is None and is_over:
                arguments = call.read_whole()
            if call.name is not None and (self._form.opening or call.name in self._names):
                pieces += self._pieces(call, arguments)
            elif is_over:
                content, self._has_content = content + call.lead + call.text, True
            if not is_over:
                return content, pieces
            self._call = None

    def _until_call(self, text: str, is_last: bool) -> tuple[str, str]:
        """The content before the next call, and the text from that call's brace on."""
        text, self._held, form = self._held + text, "", self._form
        if self.count and not self._has_content:  # what ends the last call is not content
            ending = re.match(rf"\s*(?:{re.escape(form.closing or ';')})?\s*", text)
            rest = text[ending.end() if ending else 0 :]
            if form.closing.startswith(rest):
                self._held = "" if is_last else text
                return "", ""
            text = rest
        start = rf"{re.escape(form.opening)}\s*" if form.opening else r"\A\s*"
        found = re.search(rf"{start}(?=\{{)", text) if form.opening or not self._has_content else None
        if found:
            content = text[: found.start()].rstrip()
            self._call = _CallText(text[len(content) : found.end()])
            return content, text[found.end() :]
        content = text
        if not is_last and (form.opening or not self._has_content):
            content = without_beginning_of(form.opening, text)[0].rstrip()
            content = (
                text.rstrip().removesuffix(form.opening).rstrip() if text.rstrip().endswith(form.opening) else content
            )
        self._held, self._has_content = text[len(content) :], self._has_content or bool(content)
        return content, ""

    def _pieces(self, call: "_CallText", arguments: str) -> list[dict[str, Any]]:
        piece: dict[str, Any] = {"function": {"arguments": arguments}}
        if not call.is_announced:
            call.is_announced, self._has_content = True, False
            self.count += 1
            piece = {
                "id": f"call_{uuid.uuid4().hex}",
                "type": "function",
                "function": {"name": call.name, "arguments": arguments},
            }
        is_wanted = (self._several or self.count == 1) and (arguments or "id" in piece)
        return [piece | {"index": self.count - 1}] if is_wanted else []


class _CallText:
    """One JSON object, read far enough to tell where it and its arguments end."""

    def __init__(self, lead: str) -> None:
        self.lead, self.text = lead, ""
        self.name: str | None = None
        self.is_whole = self.is_announced = False
        self._depth, self._in_string, self._is_escaped, self._in_arguments = 0, False, False, False

    def scan(self, text: str) -> tuple[str, str]:
        """What follows the object, and what is new of its arguments."""
        arguments = ""
        for at, character in enumerate(text):
            self.text += character
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = character == "\\" and not self._is_escaped
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if character == "{" and self._depth == 2 and (head := _HEAD.fullmatch(self.text)):
                    self.name, self._in_arguments = head[1], True
            if self._in_arguments:
                arguments += character
                self._in_arguments = self._depth > 1
            if self._depth == 0:
                self.is_whole = True
                return text[at + 1 :], arguments
        return "", arguments

    def read_whole(self) -> str:
        """For a call that does not begin with its name. Gives the arguments."""
        try:
            call = json.loads(self.text)
        except (ValueError, RecursionError):
            return ""
        self.name = call.get("name") if isinstance(call.get("name"), str) else None
        arguments = call.get("arguments", call.get("parameters", {}))
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
