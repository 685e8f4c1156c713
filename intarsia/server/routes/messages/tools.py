"""Finds the tools that the model may use at the end of a conversation, and writes them as a chat's functions."""

from intarsia.server.routes.translated.request import Object, object_at, text_at
from intarsia.serving.types.errors import InputError


class OfferedTools:
    """Follows a conversation's changes to its tools. A deferred tool is hidden until a block refers to it."""

    def __init__(self, tools: list[Object]) -> None:
        self._functions: dict[str, Object] = {}
        self._hidden: set[str] = set()
        for index, tool in enumerate(tools):
            name = self._define(tool, f"tools[{index}]")
            if tool.get("defer_loading"):
                self._hidden.add(name)

    def for_chat(self) -> list[Object]:
        shown = [function for name, function in self._functions.items() if name not in self._hidden]
        return [{"type": "function", "function": function} for function in shown]

    def show(self, name: str) -> None:
        self._hidden.discard(name)

    def add(self, block: Object, field: str) -> None:
        """Applies a tool_addition block, which either defines a tool or names a deferred one."""
        tool = object_at(block, "tool", field)
        if tool.get("type") == "tool_definition":
            self.show(self._define(object_at(tool, "definition", f"{field}.tool"), f"{field}.tool.definition"))
        else:
            self.show(_name_in(block, field))

    def remove(self, block: Object, field: str) -> None:
        """Applies a tool_removal block."""
        self._hidden.add(_name_in(block, field))

    def _define(self, tool: Object, field: str) -> str:
        if tool.get("type") not in (None, "custom"):
            raise InputError(f"{field} must be of the type custom. There are no built-in tools.", field)
        name = text_at(tool, "name", field)
        self._functions[name] = {
            "name": name,
            "description": tool.get("description"),
            "parameters": object_at(tool, "input_schema", field),
            "strict": tool.get("strict"),
        }
        return name


def _name_in(block: Object, field: str) -> str:
    tool = object_at(block, "tool", field)
    if tool.get("type") != "tool_reference":
        raise InputError(f"{field}.tool must be of the type tool_reference. There are no MCP servers.", field)
    return text_at(tool, "name", f"{field}.tool")
