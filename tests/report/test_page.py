"""The page, in headless Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from urllib.parse import urlencode

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import sync_playwright

from tests.credit.random_groups import random_group, shirt_group, write_lines
from tests.harness.test_chains import group as fanned_out_group
from tests.sighted import frame
from tests.tiny import make_ricol_trainer, make_trainer, patchy_critic
from tests.worlds import corridor_tasks
from trl_agents import TimeStep, load_rollouts
from trl_agents.cli import main
from trl_agents.credit import assign_credit
from trl_agents.evaluation import evaluate
from trl_agents.recipes import train_and_report
from trl_agents.report import view
from trl_agents.storage.format import episode_table, metadata_of, rollout_path

KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
# Selects each step as a user would, and reads the tables that explain its credit.
READ_ALL_STEPS = """() => [...document.querySelectorAll(".step")].map((button) => {
    button.click();
    const cells = (id) =>
        [...document.querySelectorAll(`#${id} tr`)].slice(1).map((row) => [...row.cells].map((c) => c.textContent));
    const episode = document.querySelector("#episodes option:checked").textContent;
    const title = document.querySelector("#details h2").textContent;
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
        "request": lambda request: request.url.partition("#")[0] not in addresses and problems.append(request.url),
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
    assert "The stored advantages are RLOO's" in tab.inner_text("#key")
    assert not tab.locator(".note:visible").count()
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
    link = tab.get_attribute("#link", "href")
    tab.select_option("#groups", index=0)
    tab.goto(tab.url.partition("#")[0] + link)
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


@pytest.mark.parametrize("size", [(1366, 768), (360, 740)])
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


READ_VIEW = """() => ({
    controls: [...document.querySelectorAll("input, select")].map((one) => [one.id, one.value, one.checked]),
    text: document.querySelector("#group").innerText,
    selected: document.querySelector('.step[aria-pressed="true"]')?.dataset.at,
    theme: document.documentElement.dataset.theme,
})"""
# Whether the selected step is wholly on the screen, with no header or scrolled edge over any of its corners.
IS_UNCOVERED = """() => {
    const step = document.querySelector('.step[aria-pressed="true"]');
    const { left, right, top, bottom } = step.getBoundingClientRect();
    const isOnTop = (x, y) => step.contains(document.elementFromPoint(x, y));
    return [left + 3, right - 3].every((x) => [top + 3, bottom - 3].every((y) => isOnTop(x, y)));
}"""


def episode_rows(episode, steps, group=0, reward=0):
    """`steps` are pairs of an observation and an action. The last one ends the episode with `reward`."""
    rows = [
        {"group": group, "episode": episode, "observation": seen, "action": action, "reward": 0, "terminated": False}
        for seen, action in steps
    ]
    rows[-1] |= {"reward": reward, "terminated": True}
    return rows


def selection(tab):
    return tab.inner_text("#episodes option:checked"), tab.inner_text("#details h2").partition(",")[0]


def test_back_a_reload_and_a_link_restore_the_whole_view(show, tmp_path):
    html = page_of(two_groups(), tmp_path).html
    tab = show(html)
    default = tab.evaluate(READ_VIEW)
    tab.select_option("#groups", index=1)
    tab.check("#failed")
    tab.fill("#search", "item page")
    tab.select_option("#term", label="the step term alone")
    tab.get_by_label("GiGPO").uncheck()
    tab.get_by_label("HGPO", exact=True).check()
    tab.fill("#gae_lambda", "0.25")
    tab.fill("#dca_weight", "17")
    tab.click("#theme")
    tab.click('[data-at="0:3"]')
    chosen = tab.evaluate(READ_VIEW)
    link = tab.get_attribute("#link", "href")
    expected = assign_credit(shirt_group(), gae_lambda=0.25, dca_weight=17)[3]["step_advantage"]

    show("<p>Another page")
    tab.go_back()
    assert tab.evaluate(READ_VIEW) == chosen != default
    tab.reload()
    assert tab.evaluate(READ_VIEW) == chosen
    assert show(html).evaluate(READ_VIEW) == default
    tab.goto(tab.url + link)
    assert tab.evaluate(READ_VIEW) == chosen
    assert strips(tab, "0:3")[0] == pytest.approx(expected, abs=0.006)
    tab.go_back()
    assert tab.evaluate(READ_VIEW) == default


def test_groups_with_long_names_have_links_of_their_own(show, tmp_path):
    rows = [row | {"group": "a task & " * 20 + row["group"]} for row in two_groups()]
    tab = show(page_of(rows, tmp_path).html)
    tab.select_option("#groups", index=1)
    tab.reload()
    assert tab.input_value("#groups") == "1"


def test_a_stale_or_malformed_address_opens_the_defaults_and_says_so(show, tmp_path):
    tab = show(page_of(two_groups(), tmp_path).html)
    address = tab.url
    default = tab.evaluate(READ_VIEW)
    fragments = {
        "group=gone&episode=3&step=1": "group, episode, step",
        "group=shirt&episode=0&step=length": "step",
        "group=shirt&episode=__proto__&step=-1&also=99": "episode, step",
        "lambda=NaN&K=-1": "lambda, K",
        "lambda=&K=1e999": "lambda, K",
        "term=constructor&theme=%22%3E&only=%E0%A4%A&method=gone": "only, term, theme, method",
    }
    for fragment, ignored in fragments.items():
        tab.goto(f"{address}#{fragment}")
        note = f"Not on this page, and so ignored: the link's {ignored}.\n\n"
        assert tab.evaluate(READ_VIEW) == default | {"text": note + default["text"]}

    search = "<img src=x id=made> (a[\\"
    tab.goto(f"{address}#{urlencode({'search': search})}")
    tab.reload()
    assert tab.input_value("#search") == search
    assert tab.inner_text("#found") == "0 episodes in 0 groups"
    assert tab.locator("#made").count() == 0
    tab.click("#theme")
    tab.fill("#search", "")
    assert tab.is_visible("#paths")


def test_the_search_matches_whole_words_and_steps_through_the_hits(show, tmp_path):
    rows = [
        *episode_rows(0, [("hall", "open door"), ("a pencil", "happen")]),
        *episode_rows(1, [("hall", "look"), ("a Pen, <b id=made>", "wait"), ("desk", "take pen 1")]),
        *episode_rows(0, [("penché", "open"), ("桌上有笔和纸", "c++ (x)")], group=1),
        *episode_rows(0, [("hall", "look"), ("filler\n" * 200 + "pen", "wait")], group=2),
    ]
    tab = show(page_of(rows, tmp_path).html)
    tab.fill("#search", "pen")
    assert tab.inner_text("#found") == "2 episodes in 2 groups"
    assert tab.locator("#observation mark").all_text_contents() == ["Pen"]
    assert tab.text_content("#observation") == "a Pen, <b id=made>"
    assert tab.locator("#made").count() == 0
    assert tab.inner_text("#hit-count") == "hit 1 of 3"
    tab.click("#next-hit")
    assert tab.inner_text("#hit") == "In the action: take pen 1"
    assert tab.inner_text(".step[aria-pressed=true] mark") == "pen"
    tab.press("#search", "Enter")
    assert tab.input_value("#groups") == "2"
    assert tab.evaluate("document.querySelector('#observation').scrollTop") > 1000
    tab.reload()
    assert tab.inner_text("#hit-count") == "hit 3 of 3"
    tab.click("#next-hit")
    assert tab.inner_text("#hit-count") == "hit 1 of 3"
    tab.press("#search", "Shift+Enter")
    assert tab.inner_text("#hit-count") == "hit 3 of 3"

    for search in ("笔", "C++ (", "take  PEN", "<b id=made>"):
        tab.fill("#search", search)
        assert tab.inner_text("#found") == "1 episode in 1 group"
        assert tab.inner_text("#hit mark").lower().split() == search.lower().split()


def test_long_actions_at_a_fork_have_different_labels(show, tmp_path):
    start = "search[" + "a long query " * 12
    endings = ["red]", "blue]", "blue] ", "blue" + " and more" * 20 + " small]", "blue" + " and more" * 20 + " large]"]
    actions = [start + ending for ending in endings]
    actions += ["x" * 15_000 + middle + "x" * 15_000 for middle in "ab"]
    rows = [row for episode, action in enumerate(actions) for row in episode_rows(episode, [("shop", action)])]
    tab = show(page_of(rows, tmp_path).html)
    labels = tab.locator(".step span:first-child").all_text_contents()
    assert len(set(labels)) == len(actions)
    assert max(map(len, labels)) < 130
    assert labels[0].startswith("search[a long") and labels[0].endswith("red]")
    assert labels[4].endswith("large]")
    assert tab.text_content("#action") == actions[0]


def test_a_look_alikes_link_opens_the_step_that_its_reason_names_and_keeps_the_search(show, tmp_path):
    rows = [
        *episode_rows(0, [("start", "go left"), ("hall", "push"), ("room", "buy")]),
        *episode_rows(1, [("start", "go right"), ("hall", "wait")]),
        *episode_rows(2, [("start", "go right"), ("hall", "push"), ("room", "leave")]),
        *episode_rows(3, [("start", "go right"), ("hall", "push"), ("room", "buy")], reward=1),
    ]
    tab = show(page_of(rows, tmp_path).html)
    tab.fill("#search", "left")
    tab.click('[data-at="0:1"]')
    assert "after push: buy paid 1 there and 0 here" in tab.inner_text("#apart")
    tab.click("#apart .link")
    assert selection(tab) == ("episode 3", "Step 1: push")
    assert tab.input_value("#search") == "left"
    assert tab.locator(".lane").count() == 2
    assert "not a match" in tab.locator(".lane").last.inner_text()
    opened = tab.evaluate(READ_VIEW)
    tab.reload()
    assert tab.evaluate(READ_VIEW) == opened
    tab.go_back()
    tab.locator(".lane").nth(1).wait_for(state="detached")
    assert selection(tab) == ("episode 0", "Step 1: push")
    tab.locator("#apart").get_by_text("there", exact=True).click()
    assert selection(tab) == ("episode 3", "Step 2: buy")


def test_moving_along_a_shared_row_keeps_the_episode(show, tmp_path):
    tab = show(page_of(shirt_group(), tmp_path).html)
    tab.click('[data-at="1:0"]')
    tab.select_option("#episodes", label="episode 5")
    tab.click('[data-at="1:1"]')
    for key in ("ArrowRight", "ArrowUp", "ArrowDown", "ArrowDown", "ArrowRight"):
        tab.keyboard.press(key)
    tab.reload()
    assert selection(tab) == ("episode 5", "Step 3: click[large]")


@pytest.mark.parametrize("size", [(1366, 768), (360, 740)])
def test_the_arrow_keys_keep_the_selected_step_in_full_view(show, tmp_path, size):
    rows = []
    for episode in range(9):
        steps = [(f"room {t}", f"go {episode}") for t in range(8)]
        rows += episode_rows(episode, steps)
    tab = show(page_of(rows, tmp_path).html, size=size)
    tab.focus('[data-at="0:0"]')
    for key in ["ArrowRight"] * 7 + ["ArrowDown"] * 8 + ["ArrowLeft"] * 7 + ["ArrowUp"] * 8 + ["End", "Home"]:
        tab.keyboard.press(key)
        assert tab.evaluate(IS_UNCOVERED), selection(tab)


@pytest.mark.parametrize("width", [360, 1000, 1366])
def test_the_advantage_column_is_never_cut_off(show, tmp_path, width):
    name = "an_objective_with_a_long_name/advantage"
    rows = [row | {"reward": 100 * row["reward"], name: 1.0} for row in shirt_group()]
    tab = show(page_of(rows, tmp_path).html, size=(width, 740))
    tab.get_by_label("GraphGPO").check()
    overflowing = "(all) => all.filter((one) => one.scrollWidth > one.clientWidth).map((one) => one.textContent)"
    assert tab.locator("html, .table, #credit td, #credit th").evaluate_all(overflowing) == []


def test_groups_whose_rewards_differ_come_first_in_the_whole_run(tmp_path):
    rows = []
    for group in range(60):
        differs = group >= 40
        for episode in range(2):
            text = f"{group} {episode} " * (1000 if differs else 1)
            steps = episode_rows(episode, [(text, "go")], group=group, reward=episode * differs)
            rows += [row | {"rollout": group // 10} for row in steps]
    page = page_of(rows, tmp_path, max_megabytes=0.35)
    shown = re.findall(r'"rollout":(\d+),[^}]*"mixed":(\w+)', page.html)
    assert set(shown) == {("4", "true"), ("5", "true")}
    assert f"came first: it has {len(shown)} of the 20." in page.notes[0]
    assert "it has 20 of the 20." in page_of(rows, tmp_path, max_megabytes=0.45).notes[0]


def test_extra_columns_and_a_second_objectives_advantage_are_shown(show, tmp_path):
    rows = [
        row | {"judge/advantage": row["episode"] // 7 - 0.25, "cost": 0.125, MARKUP: {"a": [1]}, "unset": None}
        for row in shirt_group()
    ]
    tab = show(page_of(rows, tmp_path).html)
    assert tab.locator("#columns td").all_text_contents() == ["cost", "0.125", MARKUP, '{"a": [1]}']
    assert tab.locator(".lane b").all_text_contents() == ["episode 0", "6 episodes", "episode 7"]
    assert [strips(tab, f"{row}:0")[3] for row in range(3)] == [-0.25, -0.25, 0.75]
    last_row = tab.locator("#credit tr").last.locator("td").all_text_contents()
    assert last_row == ["judge", "", "", "", "", "\u22120.25"]


def test_a_target_is_shown_beside_the_credit(show, tmp_path):
    rows = [
        row | {"target": [1 / len(row["actions"])] * len(row["actions"]), "feedback": "Hm."} for row in shirt_group()
    ]
    tab = show(page_of(rows, tmp_path).html)
    tab.click('[data-at="0:2"]')
    assert tab.locator("#probabilities .bar").all_text_contents() == ["0.25"] * 4
    assert tab.locator("#feedback").all_text_contents() == ["Hm."]
    assert tab.is_visible("#credit")


def test_a_call_shows_its_whole_chat_and_reply(show, tmp_path):
    rules = "\n".join(f"rule {number} " + "x" * number for number in range(0, 1500, 20))
    answer = "word " * 6000 + "end"
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": {"what": "keys"}}}
    messages = [
        {"role": "system", "content": rules},
        {"role": "user", "content": "Where are they?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "On the desk."},
        {"role": "assistant", "content": answer},
    ]
    tools = [{"type": "function", "function": {"name": "find", "description": "Finds things."}}]
    tab = show(page_of([{"messages": messages, "tools": tools, "reward": 1}], tmp_path).html)
    tab.click('[data-at="0:1"]')
    prompt = tab.text_content("#prompt")
    assert f"[system]\n{rules}\n\n[user]\nWhere are they?" in prompt
    assert all(text in prompt for text in ("Finds things.", '"what": "keys"', "[tool]\nOn the desk."))
    assert tab.text_content("#reply") == answer
    assert tab.is_visible("#credit")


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


def test_an_agents_calls_are_shown_with_their_chains_and_the_sliders_follow_those(show, tmp_path):
    rows = episode_table(0, fanned_out_group(0), {}).to_pylist()
    tab = show(page_of(rows, tmp_path).html)
    assert sum("↳" in name for name in tab.locator(".state").all_text_contents()) == 2
    tab.click('[data-at="0:2"]')
    assert tab.inner_text("#chain").startswith("This call continues step 1. The chain ends here")
    assert "shelf 1 is full" in tab.inner_text("#prompt") and tab.inner_text("#reply") == "good"
    tab.click('[data-at="0:0"]')
    assert tab.inner_text("#chain") == "This call begins a chain of calls. The chain goes on at step 5."

    tab.evaluate("recomputeCredit(groupAt(0), { ...shadow, gae_lambda: 0.9, dca_weight: 2 })")
    shown = tab.evaluate("groupAt(0).episodes.flatMap(({ steps }) => steps.map((step) => step.credit[0].advantage))")
    assert shown == pytest.approx(list(assign_credit(rows, gae_lambda=0.9, dca_weight=2)["advantage"]), abs=1e-5)


def test_frames_are_shown_and_tell_states_apart(show, tmp_path):
    class Gallery:
        def reset(self):
            self.frames = [frame(1, 24, 16), frame(2, 900, 300)]
            return TimeStep("A wall.", ["on"], images=[frame(0)], goal_images=[frame(3, 8, 8)])

        def step(self, action):
            return TimeStep("A wall.", ["on"], images=[self.frames.pop(0)], terminated=not self.frames)

    def widths(selector):
        return tab.evaluate(
            "selector => Promise.all([...document.querySelectorAll(selector)].map("
            "image => image.decode().then(() => image.naturalWidth)))",
            selector,
        )

    evaluate("random", Gallery, [{}], tmp_path / "played")
    tab = show(view(tmp_path / "played").html)
    assert tab.locator(".state").all_text_contents() == ["A", "B"] and widths(".state img") == [16, 24]
    tab.click('[data-at="0:1"]')
    assert [widths(f"#{name} img") for name in ("images", "prompt-images", "last-images")] == [[24], [8], [448]]
