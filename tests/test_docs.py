"""The Python examples in the docs run as written, on a tiny model in place of the one they name."""

import re
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]
PAGES = [
    page for page in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, saved_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(re.sub(r'"HuggingFaceTB/[^"]+"', repr(saved_model), program), {"__name__": "__main__"})
    assert list(tmp_path.glob("*/*/*.parquet"))


def test_the_first_example_of_an_own_environment_is_short():
    example = re.search(r"```python\n(.*?)```", (PROJECT / "docs/your-environment.md").read_text(), re.DOTALL)[1]
    assert "def step" in example and ".train()" in example and len(example.splitlines()) < 40
