"""The page, in headless Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import sync_playwright

from tests.credit.random_groups import random_group, shirt_group, write_lines
from tests.tiny import make_ricol_trainer, make_trainer, patchy_critic
from tests.worlds import corridor_tasks
from trl_agents import load_rollouts
from trl_agents.cli import main
from trl_agents.credit import assign_credit
from trl_agents.recipes import train_and_report
from trl_agents.report import view
from trl_agents.storage.format import metadata_of, rollout_path

KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
# Selects each step as a user would, and reads the tables that explain its credit.
READ_ALL_STEPS = """() => [...document.querySelectorAll(".step")].map((button) => {
    button.click();
    const cells = (id) =>
        [...document.querySelectorAll(`#${id} tr`)].slice(1).map((row) => [...row.cells].map((c) => c.textContent));
    const [episode, title] = ["option", "h2"].map((tag) => document.querySelector(`#details ${tag}`).textContent);
    return { episode, title, terms: cells("credit")[0].slice(1), averaged: cells("averaged"), apart: cells("apart") };
})"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        (pytest.fail if os.environ.get("TRL_AGENTS_TEST_EXTRAS") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=program, args=[*flags, "--disable-gpu"])


@pytest.fixture(scope="module")
def shared_tab(browser):
    """Each new tab would start a process."""
    return browser.new_page(offline=True)


@pytest.fixture
def show(shared_tab, tmp_path):
    """Opens HTML from a file, offline. No script may fail, and nothing else may be fetched."""
    tab, problems, addresses = shared_tab, [], []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: message.type == "error" and problems.append(message.text),
        "request": lambda request: request.url not in addresses and problems.append(request.url),
    }

    def open_page(html, scheme="light", size=(1280, 720)):
        (path := tmp_path / f"page-{len(addresses)}.html").write_text(html, encoding="utf-8")
        addresses.append(path.as_uri())
        tab.emulate_media(color_scheme=scheme)
        tab.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
        tab.goto(path.as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not problems


def page_of(rows, tmp_path, **settings):
    return view(write_lines(tmp_path / "log.jsonl", rows), **settings)


def number(text):
    return float(text.replace("\u2212", "-"))


def strips(tab, at):
    return [number(text) for text in tab.locator(f'[data-at="{at}"] span').all_text_contents()[1:]]


def test_figure_2_branches_where_the_colour_is_picked_and_says_why(show, tmp_path):
    rows, paper = shirt_group(), dict(gae_lambda=0, dca_weight=30)
    tab = show(page_of(rows, tmp_path, **paper).html)
    assert tab.locator(".lane b").all_text_contents() == ["episode 0", "7 episodes"]
    assert "".join(tab.locator(".state").all_text_contents()) == "ABCCCCC"
    methods = [{}, {"method": "gigpo"}, {"method": "grpo", "scale_rewards": "group"}]
    credit = [assign_credit(rows, **paper, **method)[2] for method in methods]
    assert strips(tab, "0:2") == pytest.approx([row["advantage"] for row in credit], abs=0.006)
    tab.select_option("#term", label="the step term alone")
    assert strips(tab, "0:0")[:2] == [0, -7.13] and strips(tab, "0:2")[0] == -5.24

    tab.click('[data-at="0:4"]')
    assert "click[buy now] paid 10 there and 0 here" in tab.locator("#apart td").all_text_contents()
    tab.keyboard.press("ArrowLeft")
    assert "after click[large]: click[buy now] paid 10 there and 0 here" in tab.inner_text("#apart")
    assert tab.locator("#averaged tr").nth(1).locator("td").all_text_contents()[1:3] == ["the same", "31"]
    tab.click("#apart .link")
    assert tab.inner_text("#details h2") == "Step 3: click[large], reward 0"
    assert tab.locator("#details option").count() == 7


def test_any_two_methods_can_be_set_side_by_side(show, tmp_path):
    tab = show(page_of(rows := shirt_group(), tmp_path).html)
    for label in ("SHADOW", "GiGPO", "GRPO", "HGPO", "GraphGPO"):
        tab.get_by_label(label, exact=True).click()
    expected = [assign_credit(rows, method)[2]["advantage"] for method in ("hgpo", "graphgpo")]
    assert strips(tab, "0:2") == pytest.approx(expected, abs=0.006)
    assert tab.locator("#credit tr td:first-child").all_text_contents() == ["HGPO", "GraphGPO"]


def assert_weights_give_the_values(tab):
    reasons = []
    for place in range(tab.locator("#groups option").count()):
        tab.select_option("#groups", index=place)
        for step in tab.evaluate(READ_ALL_STEPS):
            weights = [float(row[2]) * (row[0].count(",") + 1) for row in step["averaged"]]
            mean = np.average([number(row[4]) for row in step["averaged"]], weights=weights)
            assert number(step["terms"][0]) == pytest.approx(mean, abs=0.011)
            reasons += [reason for _, reason in step["apart"]]
    return reasons


@pytest.mark.parametrize(
    "form", ["whole", *(pytest.param(form, marks=pytest.mark.slow) for form in ("ends not logged", "no DIS"))]
)
def test_the_weights_that_are_shown_give_the_value_that_was_computed(show, tmp_path, form):
    rows = [row for seed in range(24) for row in random_group(seed, stochastic=seed % 3 == 0, group=seed)]
    if form == "ends not logged":
        rows = [row | {"next_observation": None} for row in rows]
    reasons = assert_weights_give_the_values(show(page_of(rows, tmp_path, separate_states=form != "no DIS").html))
    kinds = [
        kind for kind in ("paid", "led to", "ended the episode", "is offered", "after") if kind in " ".join(reasons)
    ]
    assert len(kinds) == (0 if form == "no DIS" else 5) and "undefined" not in " ".join(reasons)


def test_so_they_do_for_the_papers_group_and_real_alfworld_groups(show, tmp_path, reference_data):
    groups = map(json.loads, (reference_data / "credit/vectors.jsonl").read_text().splitlines())
    rows = [row for group in groups if not re.match("world|noisy", group["name"]) for row in group["rows"]]
    tab = show(page_of(rows, tmp_path).html)
    assert tab.locator("#groups option").count() == 3 and assert_weights_give_the_values(tab)


def test_a_run_shows_its_curves_its_prompts_and_the_credit_that_it_trained_on(show, tmp_path):
    settings = dict(max_rollouts=3, credit_method="rloo", eval_strategy="steps", eval_steps=4, save_strategy="epoch")
    make_trainer(tmp_path / "run", **settings).train()
    main(["view", str(tmp_path / "run"), "--output", str(tmp_path / "run.html")])
    tab, rows = show((tmp_path / "run.html").read_text(encoding="utf-8")), load_rollouts(tmp_path / "run")
    assert {"Training success", "eval_success_rate", "Entropy"} <= set(tab.locator("figcaption b").all_text_contents())
    last = np.mean([row["success"] for row in rows if row["step"] == 0 and row["rollout"] == 2])
    assert tab.locator("figcaption span").first.text_content() == f"{last:.3g} at 2"
    group = int(tab.locator("#groups option:checked").text_content().split()[0])
    first = next(row for row in rows if row["group"] == group)
    assert tab.locator("#groups option:checked").text_content().endswith(f" · task {first['task_id']}")
    assert (tab.text_content("#prompt"), tab.text_content("#reply")) == (first["prompt"], first["completion"])
    assert first["advantage"] and strips(tab, "0:0")[3] == pytest.approx(first["advantage"], abs=0.006)
    assert "The stored advantages are RLOO's" in tab.inner_text("#key") and not tab.locator(".note").count()
    assert "other settings gave them" in show(view(tmp_path / "run", method="shadow").html).inner_text("#goal")


def test_ricol_shows_the_feedback_and_the_probabilities_before_and_after(show, tmp_path):
    make_ricol_trainer(tmp_path, patchy_critic, num_generations=1, tasks_per_rollout=6).train()
    tab, rows = show(view(tmp_path).html), load_rollouts(tmp_path)
    assert None in rows["feedback"]
    for row in rows:
        tab.select_option("#groups", index=row["group"])
        tab.click(f'[data-at="0:{row["step"]}"]')
        assert (row["feedback"] or "left out of the loss") in tab.text_content("#feedback")
        expected = np.array([row[name] for name in ("action_probs", "feedback_probs", "target") if row[name]]).T
        expected = expected[np.argsort(-expected[:, -1], kind="stable")]
        assert tab.locator(".scale").first.inner_text().split() == ["0", "0.5", "1"]
        shown = list(map(float, tab.locator("#probabilities .bar").all_text_contents()))
        assert shown == pytest.approx(expected.flatten().tolist(), abs=0.006)


MARKUP = """</script><!--<script><img src=x onerror="document.title='run'"><b id=made>&amp; ${x} $title \u2028'"\\"""


@pytest.mark.parametrize("in_notebook", [False, True])
def test_markup_shows_as_text(show, tmp_path, in_notebook):
    texts = dict.fromkeys(
        ["group", "task_id", "goal", "observation", "next_observation", "prompt", "completion"], MARKUP
    )
    rows = [
        row | texts | {"episode": f"{row['episode']}{MARKUP}", "action": MARKUP + row["action"]}
        for row in shirt_group()
    ]
    page = view(write_lines(tmp_path / "<b id=made>$x.jsonl", rows))
    tab = show(f"<meta charset=utf-8>{page._repr_html_()}" if in_notebook else page.html)
    frame = tab.frames[-1]
    frame.click('[data-at="0:4"]')
    assert [frame.text_content(f"#{name}") for name in ("observation", "reply", "prompt", "last")] == [MARKUP] * 4
    assert "<img src=x" in frame.text_content("#apart") and frame.text_content("h1") == "<b id=made>$x.jsonl"
    assert frame.locator("img, #made").count() == 0 and (frame is not tab.main_frame) == in_notebook


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_figures_are_legible_and_their_colours_are_blue_and_orange(show, tmp_path, scheme):
    tab = show(page_of(shirt_group(), tmp_path).html, scheme)
    cells = tab.evaluate(
        """() => [...document.querySelectorAll(".step span:not(:first-child)")].map((cell) => {
            const pen = document.createElement("canvas").getContext("2d"), style = getComputedStyle(cell);
            const rgb = (colour) =>
                (pen.fillStyle = colour, pen.fillRect(0, 0, 1, 1), [...pen.getImageData(0, 0, 1, 1).data]);
            return [cell.textContent, rgb(style.color).slice(0, 3), rgb(style.backgroundColor).slice(0, 3)];
        })"""
    )
    assert len(cells) == 30
    for text, ink, paper in cells:
        luminance = [
            (((np.array(c) / 255 + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722] + 0.05 for c in (ink, paper)
        ]
        assert max(luminance) / min(luminance) >= 4.5 and (luminance[0] > luminance[1]) == (scheme == "dark")
        assert (paper[2] > paper[0]) == text.startswith("+")


def write_long_run(folder, rollouts):
    """16 groups of 8 episodes of 50 steps in each, with prompts of 2,000 characters and replies of 500."""
    rng, count = np.random.default_rng(0), 6400
    step, episode = np.arange(count) % 50, np.arange(count) // 50
    seen = [rng.bytes(100).hex() for _ in range(count + 1)]
    actions = [f"go to shelf {n}" for n in range(30)]
    table = pa.table(
        {"episode": episode % 8, "step": step, "observation": seen[:-1], "next_observation": seen[1:]}
        | {"actions": [actions] * count, "next_actions": [actions] * count, "action": rng.choice(actions, count)}
        | {"prompt": [f"{'rule ' * 280}\n{seen[i - 2]}\n{seen[i - 1]}\n{seen[i]}" for i in range(count)]}
        | {"completion": [rng.bytes(250).hex() for _ in range(count)], "success": episode % 3 == 0}
        | {"reward": 10.0 * (step == 49) * (episode % 3 == 0), "terminated": step == 49, "truncated": step < 0}
    )
    (folder / "rollouts").mkdir()
    for rollout in range(rollouts):
        numbered = table.append_column("rollout", [np.full(count, rollout)]).append_column(
            "group", [16 * rollout + episode // 8]
        )
        pq.write_table(numbered.replace_schema_metadata(metadata_of(None)), rollout_path(folder, rollout))


@pytest.mark.parametrize(("rollouts", "megabytes"), [(3, 2), pytest.param(150, None, marks=pytest.mark.slow)])
def test_a_long_run_gives_a_small_page_that_says_what_it_left_out(show, tmp_path, rollouts, megabytes):
    write_long_run(tmp_path, rollouts)
    page = view(tmp_path, **({"max_megabytes": megabytes} if megabytes else {}))
    assert len(page.html.encode()) < (megabytes or 20) * 1e6
    tab = show(page.html)
    shown = [int(re.search(r"rollout (\d+)", text)[1]) for text in tab.locator("#groups option").all_text_contents()]
    assert (shown[0], shown[-1]) == (0, rollouts - 1) and max(np.diff(shown)) <= 8
    left_out = 6400 * rollouts - 400 * len(shown)
    assert f"{len(shown)} of {16 * rollouts:,} groups, and leaves out {left_out:,} of" in tab.inner_text("#notes")
    assert len(tab.locator("polyline").first.get_attribute("points").split()) == rollouts
    assert show(view(tmp_path, groups=[21]).html).inner_text("#groups").startswith("21 · rollout 1")
    with pytest.raises(ValueError, match=f"no rollout 999. They run from 0 to {rollouts - 1}"):
        view(tmp_path, rollouts=[999])
    shutil.rmtree(tmp_path / "rollouts")


def test_a_reason_quotes_long_pages_from_where_they_part(show, tmp_path):
    rows = []
    for episode, (first, page) in enumerate([("a", "red shirt"), ("b", "blue shirt")]):
        steps = [("start", first), ("hall", "look"), ("x" * 200 + page, "leave")]
        rows += [
            {"group": 0, "episode": episode, "observation": seen, "action": action, "reward": 0, "ending": np.nan}
            | {"action_probs": [0.5]}
            for seen, action in steps
        ]
    tab = show(page_of(rows, tmp_path).html)
    tab.click('[data-at="0:1"]')
    assert re.search("xblue shirt” there and .*xred shirt” here", tab.inner_text("#apart"))


def test_a_log_without_rollouts_is_covered_from_end_to_end(tmp_path):
    rows = [{"group": n, "episode": 0, "observation": "a", "action": "b", "reward": 0} for n in range(900)]
    shown = list(map(int, re.findall(r'"name":"(\d+)","rollout"', page_of(rows, tmp_path).html)))
    assert len(shown) == 400 and max(np.diff([0, *shown, 899])) <= 4


def two_groups():
    other = [row | {"group": "other", "observation": f"attic {row['observation']}"} for row in shirt_group()]
    return [row | {"group": "shirt"} for row in shirt_group()] + other


def test_an_unscored_episode_is_shown_as_such_and_stays_out_of_the_others_credit(show, tmp_path):
    rows = [
        row | {"reward_known": row["episode"] != 1, "imputed_reward": 3.0 * (row["episode"] == 0)}
        for row in shirt_group()
    ]
    tab = show(page_of(rows, tmp_path).html)
    tab.locator("#dca_weight").dispatch_event("input")
    assert strips(tab, "0:0")[0] == pytest.approx(assign_credit(rows)[0]["advantage"], abs=0.006)
    lane = [text.count("reward unknown") for text in tab.locator(".lane").all_text_contents()].index(1)
    tab.click(f'[data-at="{lane}:0"]')
    assert strips(tab, f"{lane}:0") == [0, 0, 0] and "No reward function scored" in tab.inner_text("#credit")


def test_episodes_can_be_searched_and_filtered(show, tmp_path):
    tab = show(page_of(two_groups(), tmp_path).html)
    tab.check("#failed")
    assert tab.inner_text("#found") == "2 episodes in 2 groups" and tab.locator(".lane").count() == 1
    tab.fill("#search", "ATTIC")
    assert tab.inner_text("#found") == "1 episode in 1 group" and tab.inner_text("#groups").startswith("other")
    tab.uncheck("#failed")
    tab.fill("#search", "buy now")
    assert tab.inner_text("#details h2").startswith("Step") and tab.locator(".hit").count() >= 2
    tab.fill("#search", "no such text")
    assert tab.inner_text("#found") == "0 episodes in 0 groups" and not tab.is_visible("#paths")


def test_a_link_opens_its_step(show, tmp_path):
    tab = show(page_of(two_groups(), tmp_path).html)
    tab.select_option("#groups", index=1)
    tab.click('[data-at="1:3"]')
    tab.select_option("#details select", index=2)
    tab.click("#link")
    tab.select_option("#groups", index=0)
    tab.reload()
    assert tab.url.startswith("file://") and tab.url.endswith("#group=other&episode=3&step=3")
    assert tab.inner_text("#details h2").startswith("Step 3") and tab.input_value("#details select") == "2"
    assert tab.input_value("#groups") == "1"


def test_the_graph_is_one_stop_of_the_tab_key(show, tmp_path):
    tab = show(page_of(shirt_group(), tmp_path).html)
    tab.focus("#dca_weight")
    for key in ("Tab", "End", "ArrowDown", "ArrowLeft"):
        tab.keyboard.press(key)
    assert tab.evaluate("document.activeElement.dataset.at") == "1:3"
    tab.keyboard.press("Tab")
    assert tab.evaluate("document.activeElement.closest('#details') !== null")


@pytest.mark.parametrize("size", [(1366, 768), (390, 844)])
def test_a_clicked_steps_credit_is_on_the_screen_and_labels_are_whole(show, tmp_path, size):
    long = "take dishsponge 2 from sinkbasin 1 and {}"
    rows = [
        row | {"action": long.format(row["action"]), "rollout": n}
        for n in range(3)
        for row in random_group(n, group=n)
    ]
    tab = show(page_of(rows, tmp_path).html, size=size)
    tab.locator(".step").last.click()
    box, label = tab.locator("#credit").bounding_box(), tab.locator(".step span").first
    assert box["y"] >= 0 and box["y"] + box["height"] <= size[1] and tab.inner_text(".number") == "step 0"
    assert label.evaluate("one => one.scrollWidth <= one.clientWidth && one.scrollHeight <= one.clientHeight")
    assert tab.evaluate("document.documentElement.scrollWidth") <= size[0]


def test_the_terms_add_up_and_follow_lambda_and_k(show, tmp_path):
    rows = [row | {"well_formed": row["step"] != 1} for row in random_group(5)]
    fixed = dict(step_advantage_weight=2, format_penalty=0.5)
    tab = show(page_of(rows, tmp_path, **fixed).html)
    for gae_lambda, dca_weight in [(0.9, 0), (0, 30), (0.5, 6)]:
        tab.fill("#gae_lambda", str(gae_lambda))
        tab.fill("#dca_weight", str(dca_weight))
        credit = assign_credit(rows, gae_lambda=gae_lambda, dca_weight=dca_weight, **fixed).to_list()
        steps = tab.evaluate(READ_ALL_STEPS)
        assert len(steps) == tab.locator(".step").count() > 0
        for step in steps:
            episode, t = step["episode"].split(), step["title"].split()
            row = next(r for r in credit if (str(r["episode"]), f"{r['step']}:") == (episode[1], t[1]))
            cells = " ".join(step["terms"]).split()
            value, of_episode, weight, of_step, penalty, advantage = map(number, cells[:3] + cells[4:])
            assert (value, advantage) == pytest.approx((row["value"], row["advantage"]), abs=0.006)
            assert of_episode + weight * of_step - penalty == pytest.approx(advantage, abs=0.03)
            assert (weight, penalty) == (2, 0.5 * (row["step"] == 1))


def test_the_legend_says_what_is_shown(show, tmp_path):
    rows = [*shirt_group(), *(row | {"group": "lone"} for row in shirt_group() if row["episode"] == 0)]
    tab = show(page_of(rows, tmp_path).html)
    assert "would be made more likely" in tab.inner_text("#legend")
    tab.select_option("#groups", index=1)
    assert "likely" not in tab.inner_text("#legend") and "one episode" in tab.inner_text("#key")
    tab.select_option("#groups", index=0)
    tab.select_option("#term", label="the step term alone")
    assert "better than its state promised" in tab.inner_text("#legend")


def test_a_recipes_page_has_its_held_out_success_and_score(show, tmp_path):
    results = train_and_report(make_trainer(tmp_path), corridor_tasks([4, 5]))
    tab = show(view(tmp_path).html)
    for name, text in zip(("success", "score"), tab.locator("#results span").all_text_contents(), strict=True):
        assert text.startswith(f"Held-out {name}") and text.endswith(f"{results[f'{name}_after']:.2f} after")
    assert "score" in tab.inner_text(".lane")


@pytest.mark.slow
def test_the_page_works_in_jupyter(browser, tmp_path):
    import nbformat
    from nbformat.v4 import new_code_cell, new_notebook

    write_lines(tmp_path / "log.jsonl", shirt_group())
    cell = new_code_cell("from trl_agents.report import view\nview('log.jsonl')")
    nbformat.write(new_notebook(cells=[cell], metadata={"kernelspec": KERNEL}), tmp_path / "page.ipynb")
    places = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--LabApp.news_url=",
        "--expose-app-in-browser",
    ]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.extension_manager=readonly"]
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags], cwd=tmp_path, env=os.environ | places
    ) as server:
        try:
            while not (found := list(tmp_path.glob("RUNTIME/jpserver-*-open.html"))):
                assert server.poll() is None
                time.sleep(0.2)
            about = json.loads(found[0].with_name(found[0].name.replace("-open.html", ".json")).read_text())
            tab = browser.new_page()
            tab.set_default_timeout(120_000)
            tab.goto(f"{about['url']}lab/tree/page.ipynb?token={about['token']}")
            tab.get_by_text("| Idle").wait_for()
            tab.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
            frame = tab.frame_locator('iframe[title="Credit"]')
            frame.locator('[data-at="0:4"]').click()
            assert "paid 10 there and 0 here" in frame.locator("#apart").inner_text()
            frame.locator("#failed").check()
            assert frame.locator(".lane").count() == 1
        finally:
            server.terminate()
