"""The JSON schema of a tool."""

import dataclasses
import enum
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from trl_agents._utils.messages import function_schema
from trl_agents._utils.references import name_of, type_hints, unwrapped


def schema_of(tool: Any) -> dict[str, Any]:
    """Return the JSON schema of a tool, given as a function or in any form that `function_schema` accepts."""
    if callable(tool):
        # The cache is keyed by the underlying function, so a tool class's docstrings are parsed only once.
        return json.loads(_described(getattr(tool, "__func__", tool), inspect.ismethod(tool)))
    return function_schema(tool)


@lru_cache(256)
def _described(function: Callable, is_method: bool) -> str:
    tool = function.__get__(object()) if is_method else function
    schema = _by_transformers(tool) or {"type": "function", "function": _from_signature(tool)}
    properties = schema["function"]["parameters"]["properties"]
    for name, adapter in _structured_parameters(function).items():
        if name in properties:
            own = adapter.json_schema()
            properties[name] = _inlined(own, own.get("$defs", {})) | {"description": properties[name]["description"]}
    return json.dumps(schema)


def typed_arguments(tool: Callable, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert arguments to the pydantic models, dataclasses and enums in the tool's signature, or raise."""
    adapters = _structured_parameters(getattr(tool, "__func__", tool))
    return {
        name: adapters[name].validate_python(value) if name in adapters else value for name, value in arguments.items()
    }


@lru_cache(256)
def _structured_parameters(function: Callable) -> dict[str, TypeAdapter]:
    """Return an adapter for each parameter whose type pydantic can describe and transformers cannot."""
    adapters = {}
    for name, hint in type_hints(function).items():
        if name != "return" and _is_structured(hint):
            try:
                adapters[name] = TypeAdapter(hint)
            except PydanticUserError as error:
                raise ValueError(f"the type of the argument `{name}` has no JSON schema: {error}") from None
    return adapters


def _is_structured(hint: Any) -> bool:
    if typing.get_origin(hint) is not None:
        return any(map(_is_structured, typing.get_args(hint)))
    return isinstance(hint, type) and (issubclass(hint, BaseModel | enum.Enum) or dataclasses.is_dataclass(hint))


def _inlined(schema: Any, definitions: Mapping[str, Any]) -> Any:
    """Inline each `$ref`, since chat templates do not follow them. A recursive reference becomes a plain object."""
    if isinstance(schema, list):
        return [_inlined(part, definitions) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    inlined = {key: _inlined(part, definitions) for key, part in schema.items() if key not in ("$ref", "$defs")}
    if "$ref" not in schema:
        return inlined
    others = dict(definitions)
    referred = others.pop(schema["$ref"].rpartition("/")[2], {"type": "object"})
    return _inlined(referred, others) | inlined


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
    """Build a schema from the signature.

    This is used when transformers cannot, since it needs a type and a docstring line for every argument.
    """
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
    """Return a parameter's schema from its annotation, or else from its default.

    Some parsers convert a call's arguments to these types.
    """

    def tool(value: Any) -> None: ...

    by_default = type(parameter.default) if isinstance(parameter.default, int | float | list | dict) else str
    tool.__annotations__ = {"value": by_default if parameter.annotation is parameter.empty else parameter.annotation}
    tool.__doc__ = "A tool.\n\nArgs:\n    value: A value."
    schema = _by_transformers(tool)
    return schema["function"]["parameters"]["properties"]["value"] if schema else {"type": "string"}
