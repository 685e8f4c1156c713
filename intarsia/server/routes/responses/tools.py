"""Shows each kind of tool of the Responses API to the model as a function, and says what its calls stand for."""

from collections.abc import Iterable
from typing import NamedTuple

from intarsia.server.protocol.base import MAX_TOOLS
from intarsia.server.routes.translated.request import Object, object_at, objects_in, text_at
from intarsia.serving.types.errors import InputError

# Codex offers these to every model. Only OpenAI's models can use them, so the model is not shown them.
HOSTED_TOOLS = ("web_search", "web_search_preview", "image_generation", "local_shell")
TOOL_SEARCH = "tool_search"  # This is both a type of tool, and the name of its function.
_LONGEST_NAME = 256


class Target(NamedTuple):
    """Says which of the client's tools a function stands for."""

    item_type: str  # A call becomes an item of this type.
    name: str
    namespace: str = ""

    @property
    def function_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class ToolSet:
    """Collects a request's tools. A later tool replaces an earlier one of the same name."""

    def __init__(self) -> None:
        self._functions: dict[str, Object] = {}
        self._targets: dict[str, Target] = {}

    def add(self, tools: Iterable[tuple[Object, str]]) -> None:
        """Adds tools, each of which comes with the name by which errors call it."""
        for tool, field in tools:
            if tool.get("type") == "namespace":
                self._add_namespace(tool, field)
            elif tool.get("type") not in HOSTED_TOOLS:
                self._add_one(tool, field)

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    def target_of(self, function_name: str) -> Target:
        """Returns what a call stands for. The model may also call a function that it was not shown."""
        return self._targets.get(function_name, Target("function_call", function_name))

    def for_chat(self, choice: str | Object) -> Object:
        """Returns a chat's `tools` and `tool_choice`. With allowed_tools, the model is shown only those."""
        names = self.names
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = objects_in(choice.get("tools"), "tool_choice.tools", "a list of tools")
            chosen = {self._chosen(tool, field) for tool, field in allowed}
            names = [name for name in names if name in chosen]
            choice = text_at(choice, "mode", "tool_choice", default="auto")
        elif isinstance(choice, dict):
            choice = {"type": "function", "function": {"name": self._chosen(choice, "tool_choice")}}
        tools = [{"type": "function", "function": self._functions[name]} for name in names]
        return {"tools": tools, "tool_choice": choice}

    def _chosen(self, choice: Object, field: str) -> str:
        if choice.get("type") not in ("function", "custom", TOOL_SEARCH):
            raise InputError(f"{field} must be of the type function or custom. There are no built-in tools.", field)
        name = TOOL_SEARCH if choice["type"] == TOOL_SEARCH else function_name_in(choice, field)
        if name not in self._functions:
            raise InputError(f"{field} names a function that is not among the tools.", field)
        return name

    def _add_namespace(self, namespace: Object, field: str) -> None:
        """Adds a namespace's tools. Its own description goes before that of the first."""
        name = text_at(namespace, "name", field)
        preface = text_at(namespace, "description", field, default="")
        for tool, tool_field in objects_in(namespace.get("tools"), f"{field}.tools", "a list of tools"):
            if preface:
                tool = tool | {"description": _paragraphs(preface, text_at(tool, "description", tool_field, ""))}
                preface = ""
            self._add_one(tool, tool_field, name)

    def _add_one(self, tool: Object, field: str, namespace: str = "") -> None:
        match tool.get("type"):
            case "function":
                target = Target("function_call", text_at(tool, "name", field), namespace)
                function = {key: value for key, value in tool.items() if key not in ("type", "defer_loading")}
            case "custom":
                target = Target("custom_tool_call", text_at(tool, "name", field), namespace)
                function = _function_of_text(tool, field)
            case "tool_search" if tool.get("execution") == "client":
                target = Target("tool_search_call", TOOL_SEARCH)
                function = {key: tool.get(key) for key in ("description", "parameters")}
            case _:
                kinds = "function, custom, namespace, or tool_search that the client executes"
                raise InputError(f"{field} must be of the type {kinds}. There are no built-in tools.", field)

        name = target.function_name
        if len(name) > _LONGEST_NAME:
            raise InputError(f"{field} has a name of {len(name)} characters; expected at most {_LONGEST_NAME}.", field)
        if self._targets.setdefault(name, target) != target:
            raise InputError(f"{field} would be shown to the model under the same name as another tool.", field)
        self._functions[name] = function | {"name": name}
        if len(self._functions) > MAX_TOOLS:
            raise InputError(f"There are more than {MAX_TOOLS} tools, with those in namespaces and items.", "tools")


def function_name_in(item: Object, field: str) -> str:
    """Returns the name by which the model knows the tool that a call or a choice names."""
    return Target("", text_at(item, "name", field), text_at(item, "namespace", field, default="")).function_name


def _function_of_text(tool: Object, field: str) -> Object:
    """Returns a function of one string for a custom tool. Its grammar is described to the model, and not enforced."""
    text: Object = {"type": "string", "description": "The tool's whole input, as plain text."}
    if tool.get("format") and object_at(tool, "format", field).get("type") == "grammar":
        syntax, definition = (text_at(tool["format"], key, f"{field}.format") for key in ("syntax", "definition"))
        text["description"] += f" It must match this {syntax} grammar:\n{definition}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return {"description": tool.get("description"), "parameters": parameters}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
