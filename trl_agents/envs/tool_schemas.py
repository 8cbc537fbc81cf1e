"""The JSON schema of a tool."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from trl_agents._utils.references import name_of, unwrapped


def schema_of(tool: Any) -> dict[str, Any]:
    """Of a function, or of a schema with or without its `{"type": "function"}` around it."""
    if callable(tool):
        # Each instance of a tool class would have the same docstrings parsed again.
        return json.loads(_described(getattr(tool, "__func__", tool), inspect.ismethod(tool)))
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(f'a {type(tool).__name__} among them is neither a function nor a JSON schema with a "name".')
    return {"type": "function", "function": json.loads(json.dumps(function))}


@lru_cache(256)
def _described(function: Callable, is_method: bool) -> str:
    tool = function.__get__(object()) if is_method else function
    return json.dumps(_by_transformers(tool) or {"type": "function", "function": _from_signature(tool)})


def _by_transformers(tool: Callable) -> dict[str, Any] | None:
    from transformers.utils.chat_template_utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError, TypeError):
        return None


def _from_signature(tool: Callable) -> dict[str, Any]:
    """transformers refuses a function unless each argument has a type and a line in the docstring."""
    fixed = getattr(tool, "keywords", ())
    named = {
        name: one
        for name, one in inspect.signature(tool).parameters.items()
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD) and name not in fixed
    }
    parameters = {
        "type": "object",
        "properties": {name: _type_of(one) | {"description": ""} for name, one in named.items()},
        "required": [name for name, one in named.items() if one.default is one.empty],
    }
    own = unwrapped(tool)
    return {"name": name_of(own), "description": inspect.getdoc(own) or "", "parameters": parameters}


def _type_of(parameter: inspect.Parameter) -> dict[str, Any]:
    """By its annotation, or else by its default. Some parsers convert a call's arguments to these types."""

    def tool(value: Any) -> None: ...

    by_default = type(parameter.default) if isinstance(parameter.default, int | float | list | dict) else str
    tool.__annotations__ = {"value": by_default if parameter.annotation is parameter.empty else parameter.annotation}
    tool.__doc__ = "A tool.\n\nArgs:\n    value: A value."
    schema = _by_transformers(tool)
    return schema["function"]["parameters"]["properties"]["value"] if schema else {"type": "string"}
