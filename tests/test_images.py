"""Images on their way from an environment or a log to a prompt and to the stored rollouts."""

import base64
import io
import json
import pickle

import gymnasium
import numpy as np
import pytest
from datasets import Dataset, List, load_dataset
from datasets import Image as ImageFeature
from PIL import Image

from tests.sighted import frame, seeing_model
from trl_agents import Agent, Situation, TimeStep, collect_episodes, episodes_from_rollouts, load_rollouts
from trl_agents._utils.hashing import task_key
from trl_agents._utils.images import read_image, to_pil
from trl_agents._utils.messages import as_json
from trl_agents.cli import main
from trl_agents.credit import assign_credit
from trl_agents.envs import BabyAI, GymnasiumAdapter, ToolAdapter
from trl_agents.envs.protocol import ContractError, checked
from trl_agents.episodes import Decision, Turn, image_tokens, plain_ids
from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.conversation import TOKENS
from trl_agents.policy.prompts import Prompter, default_prompt
from trl_agents.storage.chats.messages import read_messages
from trl_agents.storage.format import write_episodes


def png(array):
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return file.getvalue()


def url(array):
    return f"data:image/png;base64,{base64.b64encode(png(array)).decode()}"


def seen(observation="A room.", *frames, **fields):
    return checked(TimeStep(observation, ["go"], images=list(frames), **fields), "The environment")


def shown(ids):
    return [token.image for token in image_tokens(ids)]


@pytest.fixture(scope="module")
def chat():
    return ChatFormat(seeing_model("Qwen3-VL")[1])


def test_equal_pixels_are_one_image_in_any_form_and_it_keeps_them():
    array = frame(0)
    opaque = np.dstack([array, np.full((16, 16), 255, np.uint8)])
    forms = [array, Image.fromarray(array), png(array), url(array), opaque, np.asfortranarray(array)]
    (image,) = set(map(read_image, forms))
    array[0, 0, 0] ^= 1
    assert read_image(array) != image and (np.asarray(to_pil(image)) == frame(0)).all()
    assert read_image(np.zeros((2, 8), np.uint8)) != read_image(np.zeros((8, 2), np.uint8))


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (frame(0), r"`images=\[frame\]`"),
        ([frame(0) / 255], "float64 array"),
        ([np.zeros((3, 16, 16), np.uint8)], r"shape \(3, 16, 16\)"),
        ([np.zeros((0, 4, 3), np.uint8)], "4 x 0 pixels"),
        ([Image.new("1", (5000, 4000))], "5000 x 4000 pixels.*4096 x 4096"),
        ([frame(0)] * 65, "65 images, and the limit is 64"),
        (["frame.png"], "never fetched or opened"),
        ([b"no picture"], "none of PNG"),
        ([png(frame(0))[:100]], "damaged"),
        ([None], "is a NoneType"),
    ],
)
def test_an_image_that_cannot_be_used_is_refused_by_name(images, cause):
    with pytest.raises(ContractError, match=f"`images` that cannot be used.*{cause}"):
        checked(TimeStep("A room.", images=images), "The environment")


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image_url", "image_url": {"url": url(frame(0)), "detail": "low"}},
        {"type": "input_image", "image_url": url(frame(0))},
        {"type": "image", "image": Image.fromarray(frame(0)), "text": None},
        {"type": "image", "source": {"type": "base64", "data": url(frame(0)).partition(",")[2]}},
    ],
)
def test_an_image_block_keeps_its_place_through_json_and_reaches_the_prompt(chat, block):
    content = [{"type": "text", "text": "Is"}, block, {"type": "text", "text": "a cat?"}]
    messages = read_messages([{"role": "user", "content": content}])
    text, ids = chat.encode_prompt(messages)
    image = read_image(frame(0))
    assert f"Is<|vision_start|>{image.mark}<|vision_end|>a cat?" in text
    assert shown(pickle.loads(pickle.dumps(ids))) == [image]
    assert chat.encode_prompt(json.loads(as_json(messages))) == (text, ids)
    assert read_messages(messages) == messages


def test_a_path_or_an_address_in_a_message_is_not_opened(tmp_path):
    path = tmp_path / "frame.png"
    path.write_bytes(png(frame(0)))
    for place in (str(path), path.as_uri(), "https://example.invalid/frame.png"):
        for block in ({"type": "image_url", "image_url": {"url": place}}, {"type": "image", "path": place}):
            with pytest.raises(ValueError, match="never fetched or opened"):
                read_messages([{"role": "user", "content": [block]}])


def test_text_that_spells_an_image_stays_text(chat):
    spelt = f"<|vision_start|><|image_pad|><|vision_end|>{read_image(frame(1)).mark}"
    now = seen(spelt, frame(0))
    prompt = Prompter(chat, default_prompt, 2048)(Situation.of(now, now, [], 0, "generate"))
    (token,) = image_tokens(prompt.ids)
    assert spelt in prompt.text and plain_ids(prompt.ids).count(token.placeholder) == token.count


def test_a_sampled_placeholder_is_left_out_of_later_prompts(chat):
    placeholder = chat.template.processing.placeholder
    (asked,) = read_messages([{"role": "user", "content": "Look.", "images": [frame(0)]}])
    _, ids = chat.encode_prompt([asked, {"role": "assistant", "content": "", TOKENS: (40, placeholder)}, asked])
    assert placeholder not in ids and len(shown(ids)) == 2


@pytest.mark.parametrize("history", ["window", "transcript"])
def test_a_long_prompt_loses_its_history_and_its_words_but_no_part_of_an_image(chat, history):
    first = seen("Start.", frame(0), goal="Find it.", goal_images=[frame(9)])
    image = read_image(frame(1))
    now = seen(f"{'a' * 300}{image.mark}{'b' * 300}", image, frame(2))
    situation = Situation.of(first, now, [Turn.of(first, Decision("go"))], 2, "generate", history)
    whole = Prompter(chat, default_prompt, 2048)(situation)
    assert shown(whole.ids) == [read_image(frame(seed)) for seed in (9, 0, 1, 2)]
    for length in (300, 811, 815):
        prompt = Prompter(chat, default_prompt, length)(situation)
        assert shown(prompt.ids) == [read_image(frame(seed)) for seed in (9, 1, 2)]
        assert len(prompt.ids) <= length and prompt.text.count("<image:") == 3


@pytest.mark.parametrize(
    "builder",
    [
        lambda situation: "Act.",
        lambda situation: f"{situation.observation} Act.",
        lambda situation: [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Act."}]}],
        lambda situation: [{"role": "user", "content": [{"type": "image", "image": situation.images[0]}]}],
    ],
)
def test_any_prompt_builder_shows_the_frame_once(chat, builder):
    now = seen("A room.", frame(0))
    assert shown(Prompter(chat, builder, 2048)(Situation.of(now, now, [], 0, "choose")).ids) == list(now.images)


class Forks:
    """Two steps, whose states differ only in their pictures."""

    def reset(self, **_):
        self.taken = []
        return TimeStep("A fork.", ["a", "b"], images=[frame(0, 64, 64)])

    def step(self, action):
        self.taken.append(action)
        picture = frame(1 + (self.taken[0] == "b") + 2 * (len(self.taken) == 2), 64, 64)
        won = self.taken == ["a", "a"]
        return TimeStep("A fork.", ["a", "b"], float(won), len(self.taken) == 2, images=[picture])


@pytest.fixture(scope="module")
def forks():
    return episodes_from_rollouts(collect_episodes("random", Forks, [{}], episodes_per_task=40))


def test_rollouts_store_each_image_once_and_open_with_image_features(tmp_path, forks):
    path = tmp_path / "rollouts/rollout-000000.parquet"
    path.parent.mkdir()
    write_episodes(path, 0, forks, {})
    assert 5 * 64 * 64 * 3 < path.stat().st_size < 5 * 64 * 64 * 3 + 30_000
    plain = load_dataset("parquet", data_files=str(path), split="train", cache_dir=str(tmp_path / "cache"))
    collected = collect_episodes("random", Forks, [{}], episodes_per_task=2)
    for rows in (plain, load_rollouts(tmp_path), collected, assign_credit(collected)):
        assert rows.features["images"] == List(ImageFeature()) and rows[0]["observation"] == "A fork."
        assert (np.asarray(rows[2]["images"][0]) == frame(0, 64, 64)).all()
    for again in (episodes_from_rollouts(plain), episodes_from_rollouts(list(plain))):
        assert again == forks and again[0].steps[1].next_images[0].data
    main(["credit", str(tmp_path), "--output", str(tmp_path / "credited.jsonl")])
    (step, *_) = episodes_from_rollouts(load_rollouts(tmp_path / "credited.jsonl"))[0].steps
    assert (np.asarray(to_pil(step.images[0])) == frame(0, 64, 64)).all()


def test_equal_frames_are_equal_states_and_other_frames_are_not(forks):
    rows = collect_episodes("random", Forks, [{}], episodes_per_task=40).remove_columns(["images", "next_images"])
    blind = rows.remove_columns(["image_ids", "next_image_ids"])
    in_words = blind.map(
        lambda _, n: {"observation": rows[n]["image_ids"][0], "next_observation": rows[n]["next_image_ids"][0]},
        with_indices=True,
    )
    found, expected, without = (list(assign_credit(one, "gigpo")["advantage"]) for one in (rows, in_words, blind))
    assert found == expected != without
    keyed = forks[0].with_state_keys(["same"] * 3)
    assert len({keyed.steps[0].state, keyed.steps[1].state, keyed.steps[1].next_state}) == 3


@pytest.mark.parametrize("shape", ["openai", "trl", "sharegpt"])
def test_a_logged_chat_keeps_its_images(tmp_path, chat, shape):
    reply = {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}
    block = {"type": "image_url", "image_url": {"url": url(frame(0))}} if shape == "openai" else {"type": "image"}
    row = {"messages": [{"role": "user", "content": [block, {"type": "text", "text": "What?"}]}, reply]}
    if shape == "sharegpt":
        row = {"conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A cat."}]}
    if shape == "openai":
        (tmp_path / "log.jsonl").write_text(json.dumps(row))
    else:
        Dataset.from_list([row | {"images": [Image.fromarray(frame(0))]}]).to_parquet(tmp_path / "log.parquet")
    rows = load_rollouts(tmp_path)
    assert (np.asarray(rows[0]["images"][0]) == frame(0)).all()
    (situation,) = episodes_from_rollouts(rows)[0].situations(0, "tool", "transcript")
    prompt = Prompter(chat, default_prompt, 2048)(situation)
    assert shown(prompt.ids) == [read_image(frame(0))] and "<|vision_end|>What?" in prompt.text
    main(["export", str(tmp_path), "--output", str(tmp_path / "out/chats.jsonl")])
    (exported,) = episodes_from_rollouts(load_rollouts(tmp_path / "out/chats.jsonl"))
    assert exported.steps[0].images == (read_image(frame(0)),)


def test_a_tasks_image_joins_the_goal_of_any_environment_and_identifies_the_task():
    class Quiz:
        def reset(self, **_):
            return TimeStep("Ready.", ["a"], goal="Name it.")

        def step(self, action):
            return TimeStep("Done.", terminated=True)

    tasks = Dataset.from_list([{"image": Image.fromarray(frame(seed))} for seed in (0, 1)])
    episodes = episodes_from_rollouts(collect_episodes("random", Quiz, tasks))
    assert [episode.goal for episode in episodes] == [f"Name it.{read_image(frame(seed)).mark}" for seed in (0, 1)]
    assert episodes[0].goal_images[0].data
    assert task_key(tasks[0]) == task_key(tasks[0]) == task_key(episodes[0].task) != task_key(tasks[1])
    assert collect_episodes("random", Quiz, [{"image": "python:3.12"}])["goal"] == ["Name it."]


def test_a_tool_may_return_a_bare_image_and_a_board_of_numbers_stays_text():
    def look():
        return frame(0)

    def board():
        return np.eye(2, dtype=np.uint8)

    def source():
        return "data:image/svg+xml,<svg/>"

    adapter = ToolAdapter([look, board, source])
    adapter.reset(prompt="Look.")
    assert adapter.step("look()").images == (read_image(frame(0)),)
    assert adapter.step("board()").observation == "[[1 0]\n [0 1]]"
    assert adapter.step("source()").observation == source()


@pytest.mark.parametrize(
    ("observation", "text", "count"),
    [
        (frame(0), "", 1),
        ({"text": "Hi.", "pixels": frame(0)}, "Hi.", 1),
        (np.stack([frame(0)] * 2), "", 2),
        (3, "", 1),
    ],
)
def test_gymnasiums_frames_are_shown(observation, text, count):
    class Screen(gymnasium.Env):
        action_space = gymnasium.spaces.Discrete(2)
        render_mode = "rgb_array"

        def reset(self, seed=None, options=None):
            return observation, {}

        def render(self):
            return frame(0)

    first = checked(GymnasiumAdapter(Screen()).reset(), "The adapter")
    assert (first.observation, first.images) == (text, (read_image(frame(0)),) * count)


def test_babyai_can_draw_its_view():
    world = BabyAI("GoToObj", observations="pixels")()
    first = checked(world.reset(seed=0), "BabyAI")
    turns = [checked(world.step("left"), "BabyAI").images for _ in range(4)]
    assert first.observation == "" and first.images[0].size == (224, 224)
    assert turns[0] != first.images == turns[3]


def test_a_rotated_photo_is_upright_and_16_bits_are_scaled():
    exif = Image.Exif()
    exif[0x0112] = 6
    file = io.BytesIO()
    Image.fromarray(frame(0)[:8]).save(file, "PNG", exif=exif)
    for form in (file.getvalue(), Image.open(file)):
        np.testing.assert_array_equal(to_pil(read_image(form)), np.rot90(frame(0)[:8], -1))
    assert to_pil(read_image(Image.fromarray(np.full((2, 2), 0x4000, np.uint16)))).getpixel((0, 0)) == (64, 64, 64)


@pytest.mark.parametrize(
    "task",
    [
        {"image": "photos/cat.JPG"},
        {"images": ["https://example.com/cat"]},
        {"image": frame(0).tolist()},
        {"image": frame(0) / 255},
        {"image": b"not a picture"},
    ],
)
def test_a_tasks_picture_that_the_model_would_not_see_is_refused(task):
    with pytest.raises(ContractError, match="the column `image"):
        ToolAdapter([]).reset(prompt="What is this?", **task)


def test_other_uses_of_an_image_column_pass_and_a_picture_elsewhere_is_pointed_out(caplog):
    class Viewer:
        def reset(self, image, **_):
            return f"Open {image}."

    assert ToolAdapter(Viewer()).reset(image="cat.png").goal == "Open cat.png."
    assert not ToolAdapter([]).reset(prompt="Fix it.", image="python:3.11", drawing=frame(0)).goal_images
    assert "not shown the pictures in `drawing`" in caplog.text


def test_a_bare_agent_replies_once_to_each_prompt_and_sees_a_later_rows_image():
    agent = Agent(*seeing_model("Qwen3-VL"), max_completion_length=1)
    tasks = [{"prompt": "Hello.", "image": None}, {"prompt": "What is this?", "image": png(frame(0))}]
    assert len(collect_episodes(agent, None, tasks)) == 2
    queries = [step.decision.response.query for episode in agent.play(None, tasks) for step in episode.steps]
    assert [set(shown(query.prompt)) for query in queries] == [set(), {read_image(frame(0))}]
