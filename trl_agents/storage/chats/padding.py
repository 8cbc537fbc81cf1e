"""Removes Arrow's padding: each object in a column gets the keys of all the others, as nulls."""

import re
from collections.abc import Mapping
from typing import Any

from trl_agents.episodes import Tools

_PADDED_TYPE = re.compile(r"\b(?:arguments|args|input|properties): struct<")


def is_padded(schema: Any) -> bool:
    """Return whether an Arrow schema stores tool calls or tools as structs rather than as JSON."""
    return any(_PADDED_TYPE.search(str(column.type)) for column in schema)


def own_arguments(function: Mapping[str, Any], tools: Tools, from_arrow: bool) -> dict[str, Any]:
    """Return a call's arguments without padding.

    A null is kept if the tool's schema has a use for it. Without a schema, it is kept unless Arrow may have added it.
    """
    schemas = [
        tool["function"].get("parameters", {}) for tool in tools if tool["function"]["name"] == function["name"]
    ]
    schema = schemas[0] if schemas else {}
    properties = schema.get("properties") or {}

    def is_meant(name: str) -> bool:
        if from_arrow:
            return name in (schema.get("required") or ())
        return not schemas or name in properties or bool(schema.get("additionalProperties"))

    arguments = {name: value for name, value in function["arguments"].items() if value is not None or is_meant(name)}
    return {name: without_nulls(value) for name, value in arguments.items()} if from_arrow else arguments


def without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def has_null_property(tool: Mapping[str, Any]) -> bool:
    """Return whether a tool's schema has a null property, which can only be Arrow's padding."""
    properties = tool["function"].get("parameters", {}).get("properties")
    return isinstance(properties, Mapping) and None in properties.values()
