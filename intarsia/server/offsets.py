"""Where the tokens of an echoed prompt start in its text."""

from intarsia.serving.generation import start_within
from intarsia.serving.tokenizer import TextStream, Tokenizer


def in_given_text(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Decoding would not do here: the ids may have a BOS that the text lacks, or stand for a normalised text."""
    [encoding] = tokenizer.backend.encode_batch([text], add_special_tokens=add_special_tokens)
    offsets = []
    covered = 0
    for start, end in encoding.offsets:
        if end == 0:  # a token that the tokenizer added
            offsets.append(covered)
        else:
            # Some tokenizers leave a token's leading space out of its span.
            gap = text[covered:start]
            offsets.append(start - len(gap) + len(gap.rstrip()))
        covered = max(covered, end)
    return offsets


def in_decoded_text(tokenizer: Tokenizer, text: str, ids: list[int | None]) -> list[int]:
    """`text` is what the ids decode to. None is a row, which has no text."""
    stream = TextStream(tokenizer, [], skip_special=False)
    offsets = []
    length = 0
    for token in ids:
        if token is None:
            offsets.append(length)
        else:
            new = stream.add(token)
            offsets.append(length + start_within(new, token, tokenizer))
            length += len(new)
    # The stream keeps a first token's leading space, which SentencePiece drops from a whole text.
    dropped = length + len(stream.flush()) - len(text)
    return [max(offset - dropped, 0) for offset in offsets]
