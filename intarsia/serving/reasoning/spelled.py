"""Supports models that have no tokens for their reasoning tags, and spell them out."""

from collections.abc import Sequence

import numpy as np

from intarsia.serving.reasoning.thinking import State, Thinking


class SpelledThinking(Thinking):
    """Finds the tags by their text, since a tag's first and last tokens may take in the characters around it."""

    def state_after(self, prompt_ids: Sequence[int] | np.ndarray) -> State:
        last_turn = self._text_after_markup(prompt_ids)
        before, start_tag, after = last_turn.rpartition(self.format.start_tag)
        if last_turn.rstrip().endswith(self.format.end_tag):
            return "answering"
        if not start_tag or self.format.end_tag in after:
            return "undecided"
        is_at_end = not after.strip()
        begins_line = not before or before.endswith("\n")
        if is_at_end or begins_line:
            return "thinking"
        return "undecided"

    def ends_at(self, output_ids: list[int], index: int) -> bool:
        end_tag = self.format.end_tag
        token_text = self._tokenizer.token_text
        if end_tag[-1] not in token_text(output_ids[index]):
            return False
        first = max(index + 1 - len(end_tag), 0)  # Each token has at least one character.
        return end_tag in "".join(map(token_text, output_ids[first : index + 1]))

    def _find_tag_ids(self) -> tuple[list[int], list[int]]:
        # These models break the line after the start tag, and that changes the tag's last token.
        opening_ids = self._tokenizer.encode(self.format.start_tag + "\n", add_special_tokens=False)
        end_ids = self._tokenizer.encode(self.format.end_tag, add_special_tokens=False)
        return opening_ids, end_ids

    def _text_after_markup(self, prompt_ids: Sequence[int] | np.ndarray) -> str:
        """Decodes what follows the prompt's last added token. A tag before that belongs to an earlier message."""
        ids = np.asarray(prompt_ids)
        markup_places = np.flatnonzero(np.isin(ids, self._added_ids))
        if len(markup_places):
            ids = ids[markup_places[-1] + 1 :]
        return str(self._tokenizer.backend.decode(ids.tolist()))
