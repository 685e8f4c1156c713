"""Builds a message's content blocks from a chat's deltas, and the events that tell a stream of each change."""

from collections.abc import Iterator

from intarsia.server.routes.translated.reply import new_id, parse_arguments
from intarsia.server.routes.translated.request import Object


class ContentBlocks:
    """Collects the blocks of one message, of which only the last is open.

    Encode an event before taking the next, since events hold the blocks themselves.
    """

    def __init__(self) -> None:
        self.blocks: list[Object] = []
        self._open_type: str | None = None
        self._texts: list[str] = []  # These belong to the open block.
        self._call_index = None

    def add(self, delta: Object) -> Iterator[Object]:
        calls = delta.get("tool_calls", ())
        # What ends the open call came before any text in the same delta.
        yield from self._add_calls([call for call in calls if call["index"] == self._call_index])
        if reasoning := delta.get("reasoning"):
            yield from self._add_text("thinking", reasoning, signature="")
        if content := delta.get("content"):
            yield from self._add_text("text", content)
        yield from self._add_calls([call for call in calls if call["index"] != self._call_index])

    def close(self) -> Iterator[Object]:
        """Closes the open block, if there is one."""
        if self._open_type is None:
            return
        block = self.blocks[-1]
        text = "".join(self._texts)
        if self._open_type == "tool_use":
            block["input"] = parse_arguments(text)
        else:
            block[self._open_type] = text
        if self._open_type == "thinking":
            block["signature"] = new_id("sig")  # Clients demand one, but it is never checked.
            yield self._delta("signature_delta", signature=block["signature"])
        self._open_type = None
        yield self._event("stop")

    def _add_text(self, block_type: str, text: str, **fields: str) -> Iterator[Object]:
        """Adds thinking or text. Either block, and its delta, has its text under the name of its type."""
        if self._open_type != block_type:
            yield from self._open({"type": block_type, block_type: "", **fields})
        self._texts.append(text)
        yield self._delta(f"{block_type}_delta", **{block_type: text})

    def _add_calls(self, calls: list[Object]) -> Iterator[Object]:
        for call in calls:
            function = call["function"]
            if call["index"] != self._call_index:
                self._call_index = call["index"]
                yield from self._open({"type": "tool_use", "id": call["id"], "name": function["name"], "input": {}})
            if arguments := function.get("arguments"):
                self._texts.append(arguments)
                yield self._delta("input_json_delta", partial_json=arguments)

    def _open(self, block: Object) -> Iterator[Object]:
        yield from self.close()
        self.blocks.append(block)
        self._open_type = block["type"]
        self._texts = []
        yield self._event("start", content_block=block)

    def _delta(self, delta_type: str, **fields: str) -> Object:
        return self._event("delta", delta={"type": delta_type, **fields})

    def _event(self, name: str, **fields: Object) -> Object:
        return {"type": f"content_block_{name}", "index": len(self.blocks) - 1, **fields}
