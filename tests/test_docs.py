"""The Python examples in the docs run as written, on a tiny model in place of the one they name."""

import re
import runpy
from pathlib import Path

import pytest

from tests.sighted import seeing_model
from tests.test_releases import PUBLIC
from tests.tiny import make_imitation_trainer, make_ppo_trainer, make_ricol_trainer, make_trainer, patchy_critic
from tests.vllm_stand_in import served_trainer
from tests.worlds import GuidedCorridor
from trl_agents.reflection import ScriptedCritic

PROJECT = Path(__file__).parents[1]
# tests/test_trl_pages.py runs these.
ELSEWHERE = ("from-grpo.md", "serving.md")
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
PAGES = [page for page in PAGES if "```python" in page.read_text() and page.name not in ELSEWHERE]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, saved_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "me/my-agent" in program:
        make_trainer(tmp_path / "agent").save_model()
    if "SmolVLM" in program:
        saved_model = str(tmp_path / "seeing")
        for part in seeing_model():
            part.save_pretrained(saved_model)
    scope = {"__name__": "__main__"}
    program = re.sub(r"max_rollouts=\d\d+", "max_rollouts=1", program)
    exec(re.sub(r'"HuggingFaceTB/[^"]+"', repr(saved_model), program).replace("me/my-agent", "agent"), scope)
    assert list(tmp_path.glob("*/*/*.parquet")) or scope["episodes"]


def test_every_link_leads_somewhere():
    for page in [*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md"), PROJECT / "benchmarks/README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings], (page, anchor)


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(PROJECT / "docs/generate.py"))["pages"]()
    outdated = [name for name, text in pages.items() if (PROJECT / "docs" / name).read_text() != text]
    assert not outdated, "Run `make reference`."


def test_the_reference_has_every_released_name():
    headings = re.findall(r"(?m)^### (.*)", (PROJECT / "docs/reference.md").read_text())
    assert set(" ".join(PUBLIC.values()).split()) <= set(headings)


def test_the_site_and_the_index_lead_to_every_page():
    navigation = (PROJECT / "zensical.toml").read_text()
    index = (PROJECT / "docs/index.md").read_text()
    pages = [page.name for page in PROJECT.glob("docs/*.md") if page.name != "index.md"]
    assert [name for name in pages if f'"{name}"' not in navigation or f"({name})" not in index] == []


def test_the_worked_example_has_the_figures_that_it_gives():
    page, scope = (PROJECT / "docs/shadow.md").read_text(), {}
    exec(re.search(r"## A worked example.*?```python\n(.*?)```", page, re.DOTALL)[1], scope)
    gigpo = scope["assign_credit"](scope["rows"], "gigpo", gamma=1)
    for credit, column in [(scope["shadow"], "value"), (scope["shadow"], "step_advantage"), (gigpo, "step_advantage")]:
        assert " | ".join(f"{value:.1f}" for value in credit[column]) in page


def test_every_logged_metric_is_explained(tmp_path):
    manual = "".join(page.read_text() for page in PROJECT.glob("docs/*.md"))
    trainers = [
        make_trainer(tmp_path / "shadow", beta=0.1, num_iterations=2),
        make_ricol_trainer(tmp_path / "ricol", patchy_critic),
        make_trainer(tmp_path / "held", use_adaptive_entropy=True),
        make_ricol_trainer(tmp_path / "advised", ScriptedCritic(), {"environment_factory": GuidedCorridor}),
        make_imitation_trainer(tmp_path / "imitation", None),
        served_trainer(tmp_path / "vllm"),
        make_ppo_trainer(tmp_path / "ppo"),
        make_trainer(tmp_path / "joint", {"critic": patchy_critic}, action_mode="generate", dynamic_sampling=True),
    ]
    for trainer in trainers:
        trainer.train()
        assert [name for name in trainer.state.log_history[0] if f"`{name}`" not in manual] == []
