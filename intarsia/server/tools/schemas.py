"""Reads a tool's JSON schema, for the formats whose arguments are not JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Schema = dict[str, Any]

# What reading a schema of the wrong shape can raise.
SCHEMA_ERRORS = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
# Keywords that say nothing about which values are valid.
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$schema", "$id", "$comment", "$defs", "definitions", "strict"}
)

# References can form a cycle, or double the work at each level.
_MAX_EXPANSIONS = 1024
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}


@dataclass(frozen=True)
class FunctionSchema:
    parameters: Schema | None
    # If it is not strict, the keywords that cannot be enforced are ignored.
    is_strict: bool = False

    def argument_types(self, key: str) -> list[str]:
        """The JSON types that an argument may have. Empty if the schema does not say, or cannot be read."""
        lenient = FunctionSchema(self.parameters)
        types = []
        try:
            for parameters in lenient.alternatives(self.parameters):
                schema = parameters.get("properties", {}).get(key, parameters.get("additionalProperties"))
                types += [choice["type"] for choice in lenient.alternatives(schema) if "type" in choice]
        except SCHEMA_ERRORS:
            return []
        return types

    def alternatives(self, schema: Any) -> list[Schema]:
        """Flattens references and unions into schemas that each have at most one `type`."""
        flat: list[Schema] = []
        pending = [schema]
        for _ in range(_MAX_EXPANSIONS):
            if not pending:
                return flat
            current = pending.pop()
            if current is False:  # JSON Schema's way to allow nothing
                continue
            if not isinstance(current, dict):
                current = {}
            expanded = self._expand(current)
            if expanded is None:
                flat.append(current)
            else:
                pending += reversed(expanded)
        raise ValueError("it has too many alternatives, or a cycle of references")

    def _expand(self, schema: Schema) -> list[Any] | None:
        """Replaces one keyword by the alternatives that it stands for. None if the schema is flat."""
        rest = dict(schema)
        if "$ref" in rest:
            target = self._resolve(rest.pop("$ref"))
            return [self._merge(rest, target)]
        if "allOf" in rest:
            for part in rest.pop("allOf"):
                if "$ref" in part:
                    part = self._resolve(part["$ref"])
                rest = self._merge(rest, part)
            return [rest]
        for union in ("anyOf", "oneOf"):
            if union in rest:
                choices = rest.pop(union)
                return [self._merge(rest, choice) for choice in choices]
        if "const" in rest:
            rest["enum"] = [rest.pop("const")]
            return [rest]
        if rest.pop("nullable", False):
            return [rest, {"type": "null"}]
        if isinstance(rest.get("type"), list):
            return [rest | {"type": name} for name in rest["type"]]
        if "type" not in rest and "enum" in rest:
            names = dict.fromkeys(_TYPE_NAMES[type(value)] for value in rest["enum"])
            return [rest | {"type": name} for name in names]
        if "type" not in rest and "properties" in rest:
            return [rest | {"type": "object"}]
        return None

    def _resolve(self, reference: str) -> Any:
        origin, *path = reference.split("/")
        if origin != "#":
            raise ValueError("a $ref leads out of the schema")
        target: Any = self.parameters
        for step in path:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
        return target

    def _merge(self, outer: Schema, inner: Any) -> Any:
        """A schema for the values that fit both. Where they set the same keyword, the inner one wins."""
        if not isinstance(inner, dict):
            return inner and outer
        merged = outer | inner
        for keyword in (outer.keys() & inner.keys()) - ANNOTATIONS:
            if keyword == "required":
                merged[keyword] = [*outer[keyword], *inner[keyword]]
            elif keyword == "properties":
                merged[keyword] = outer[keyword] | inner[keyword]
            elif self.is_strict and outer[keyword] != inner[keyword]:
                raise ValueError(f"two values of {keyword} cannot be enforced together in this tool format")
        return merged


FunctionSchemas = Mapping[str, FunctionSchema]  # by the function's name
