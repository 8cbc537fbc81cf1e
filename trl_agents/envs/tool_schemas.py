"""The JSON schema of a tool."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from trl_agents._utils.references import name_of, unwrapped

_PLAIN_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array"}


def schema_of(tool: Any) -> dict[str, Any]:
    """Of a function, or of a schema with or without its `{"type": "function"}` around it."""
    if callable(tool):
        # Each instance of a tool class would have the same docstrings parsed again.
        return json.loads(_described(getattr(tool, "__func__", tool), inspect.ismethod(tool)))
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(f'{tool!r:.80} is neither a function nor a JSON schema with a "name".')
    return {"type": "function", "function": json.loads(json.dumps(function))}


@lru_cache(256)
def _described(function: Callable, is_method: bool) -> str:
    from transformers.utils.chat_template_utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    tool = function.__get__(object()) if is_method else function
    try:
        return json.dumps(get_json_schema(tool))
    except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError, TypeError):
        return json.dumps({"type": "function", "function": _from_signature(tool)})


def _from_signature(tool: Callable) -> dict[str, Any]:
    """transformers refuses a function unless each argument has a type and a line in the docstring."""
    fixed = getattr(tool, "keywords", ())
    named = {
        name: one
        for name, one in inspect.signature(tool).parameters.items()
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD) and name not in fixed
    }
    kinds = {name: getattr(one.annotation, "__name__", str(one.annotation)) for name, one in named.items()}
    parameters = {
        "type": "object",
        "properties": {
            name: {"type": _PLAIN_TYPES.get(kind, "string"), "description": ""} for name, kind in kinds.items()
        },
        "required": [name for name, one in named.items() if one.default is one.empty],
    }
    own = unwrapped(tool)
    return {"name": name_of(own), "description": inspect.getdoc(own) or "", "parameters": parameters}
