"""Collects the rules of one grammar, in llguidance's dialect of Lark."""

import re
from collections.abc import Sequence
from string import Template

from intarsia.serving.structured_output.grammar import MAX_GRAMMAR_CHARACTERS, literal
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError


class LarkWriter:
    def __init__(self, markers: Sequence[str], tokenizer: Tokenizer) -> None:
        # In llguidance, no string matches a token that looks special, so an added token is named by its id.
        self.marker_ids: dict[str, int] = {}
        for marker in markers:
            token = tokenizer.backend.token_to_id(marker)
            if token in tokenizer.added:
                self.marker_ids[marker] = token
        self._lines: list[str] = []
        self._length = 0
        self._name_count = 0

    def grammar(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._name_count += 1
        return f"r{self._name_count}"

    def rule(self, body: str, name: str | None = None) -> str:
        """Adds a rule, and returns its name."""
        name = name or self.new_name()
        self._lines.append(f"{name}: {body}")
        self._length += len(body)
        if self._length > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"The grammar for these tools has over {MAX_GRAMMAR_CHARACTERS} characters.", "tools")
        return name

    def terminal(self, body: str) -> str:
        """Adds a rule that the lexer matches as a whole, and returns its name."""
        return self.rule(body, self.new_name().upper())

    def terminal_then(self, body: str, closing: str) -> str:
        """Returns an expression for a terminal of any length, and for the fixed text that ends it."""
        first_piece = self._split_at_markers(closing)[0]
        if first_piece in self.marker_ids:
            return f"{self.terminal(body)} {self.text(closing)}"
        # The lexer is greedy, so a body that was a terminal of its own would run on into the closing text.
        terminal = self.terminal(f"({body}) {literal(first_piece)}")
        return f"{terminal} {self.text(closing.removeprefix(first_piece))}"

    def text(self, template: str, **values: str) -> str:
        """Returns an expression for a fixed text, with `values` in place of its $names."""
        expressions = []
        for piece in self._split_at_markers(template):
            if piece in self.marker_ids:
                expressions.append(f"<[{self.marker_ids[piece]}]>")
            else:
                expressions.append(literal(Template(piece).substitute(values)))
        return " ".join(expressions)

    def _split_at_markers(self, text: str) -> list[str]:
        """Splits a text into the markers that are tokens, and the texts between them."""
        pieces = [text]
        if self.marker_ids:
            pieces = re.split("(" + "|".join(map(re.escape, self.marker_ids)) + ")", text)
        return [piece for piece in pieces if piece]
