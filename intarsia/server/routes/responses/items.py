"""Builds a response's output items from a chat's deltas, and the events that tell a stream of each change."""

from collections.abc import Iterator, Sequence
from typing import Any

from intarsia.server.routes.responses.tools import Target, ToolSet
from intarsia.server.routes.translated.reply import new_id, parse_arguments
from intarsia.server.routes.translated.request import Object
from intarsia.serving.types.lazy_list import LazyList

# An item's type decides how its id begins and the type of its one part, which also names its events.
_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class OutputItems:
    """Collects the items of one response, of which only the last is open.

    Encode an event before taking the next, since events hold the items themselves.
    """

    def __init__(self, tools: ToolSet) -> None:
        self._tools = tools
        self.items: list[Object] = []
        self._is_open = False
        self._texts: list[str] = []  # These belong to the open item.
        self._logprob_places: list[tuple[Sequence[Object], int]] = []  # Each is in a delta's lazy list.
        self._call_index = None

    def add(self, delta: Object, logprobs: Sequence[Object]) -> Iterator[Object]:
        calls = delta.get("tool_calls", ())
        # What ends the open call came before any text in the same delta.
        yield from self._add_calls([call for call in calls if call["index"] == self._call_index])
        if reasoning := delta.get("reasoning"):
            yield from self._add_text("reasoning", reasoning, [])
        if (content := delta.get("content")) or (logprobs and self._open_type == "message"):
            yield from self._add_text("message", content or "", logprobs)
        yield from self._add_calls([call for call in calls if call["index"] != self._call_index])

    def _add_calls(self, calls: list[Object]) -> Iterator[Object]:
        for call in calls:
            function = call["function"]
            if call["index"] != self._call_index:
                self._call_index = call["index"]
                target = self._tools.target_of(function["name"])
                yield from self._open(target.item_type, call_id=call["id"], **_opening_fields(target))
            if arguments := function.get("arguments"):
                self._texts.append(arguments)
                if self._open_type == "function_call":  # The other calls must be parsed first.
                    yield self._event("function_call_arguments.delta", delta=arguments)

    def end(self, status: str) -> Iterator[Object]:
        """Closes the last item. If nothing was said it adds an empty message, since clients expect one."""
        if not self.items:
            yield from self._add_text("message", "", [])
        yield from self._close(status)

    @property
    def _open_type(self) -> str | None:
        return self.items[-1]["type"] if self._is_open else None

    @property
    def _logprobs(self) -> LazyList[Object]:
        return LazyList(lambda place: place[0][place[1]], self._logprob_places)

    def _add_text(self, item_type: str, text: str, logprobs: Sequence[Object]) -> Iterator[Object]:
        if self._open_type != item_type:
            fields: Object = {"role": "assistant"} if item_type == "message" else {"summary": []}
            yield from self._open(item_type, content=[], **fields)
            yield self._event("content_part.added", content_index=0, part=self._part(""))
        self._texts.append(text)
        self._logprob_places += ((logprobs, at) for at in range(len(logprobs)))
        more = {"logprobs": logprobs} if item_type == "message" else {}
        yield self._event(f"{_PART_TYPES[item_type]}.delta", content_index=0, delta=text, **more)

    def _open(self, item_type: str, **fields: Any) -> Iterator[Object]:
        yield from self._close("completed")
        self.items.append({"id": new_id(_PREFIXES[item_type]), "type": item_type, "status": "in_progress", **fields})
        self._is_open = True
        self._texts = []
        self._logprob_places = []
        yield self._event("output_item.added", item=self.items[-1])

    def _close(self, status: str) -> Iterator[Object]:
        if not self._is_open:
            return
        item = self.items[-1]
        text = "".join(self._texts)
        if item["type"] == "function_call":
            item["arguments"] = text
            yield self._event("function_call_arguments.done", name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            item["input"] = _custom_input(text)
            yield self._event("custom_tool_call_input.delta", delta=item["input"])
            yield self._event("custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "tool_search_call":
            item["arguments"] = parse_arguments(text)
        else:
            part = self._part(text)
            item["content"] = [part]
            more = {"logprobs": self._logprobs} if item["type"] == "message" else {}
            yield self._event(f"{part['type']}.done", content_index=0, text=text, **more)
            yield self._event("content_part.done", content_index=0, part=part)
        item["status"] = status
        self._is_open = False
        yield self._event("output_item.done", item=item)

    def _part(self, text: str) -> Object:
        part: Object = {"type": _PART_TYPES[self.items[-1]["type"]], "text": text}
        if part["type"] == "output_text":
            part |= {"annotations": [], "logprobs": self._logprobs}
        return part

    def _event(self, name: str, /, **fields: Any) -> Object:
        place: Object = {"output_index": len(self.items) - 1}
        if "item" not in fields:
            place["item_id"] = self.items[-1]["id"]
        return {"type": f"response.{name}", **place, **fields}


def _opening_fields(target: Target) -> Object:
    """Returns the fields of a call's item, before any of its arguments have come."""
    if target.item_type == "tool_search_call":
        return {"execution": "client", "arguments": {}}
    fields = {"name": target.name}
    if target.namespace:
        fields["namespace"] = target.namespace
    if target.item_type == "custom_tool_call":
        return fields | {"input": ""}
    return fields | {"arguments": ""}


def _custom_input(arguments: str) -> str:
    """Returns a custom tool's one string. If the model wrote anything else, the tool gets that, and can object."""
    text = parse_arguments(arguments).get("input")
    return text if isinstance(text, str) else arguments
