"""An MkDocs hook. It puts a table of a config's own fields, with their help, in the place of `<!-- CLASS -->`."""

import html
import re
from dataclasses import fields
from typing import Any

import trl_agents


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"<!-- (\w+Config) -->", lambda found: _table_of(getattr(trl_agents, found[1])), markdown)


def _table_of(config: type) -> str:
    base = config.__base__ if config is trl_agents.AgentConfig else trl_agents.AgentConfig
    own = [field for field in fields(config) if field not in fields(base)]
    rows = (f"| `{one.name}` | `{one.default!r}` | {html.escape(one.metadata['help'], quote=False)} |" for one in own)
    return "\n".join(["| setting | default | meaning |", "| --- | --- | --- |", *rows])
