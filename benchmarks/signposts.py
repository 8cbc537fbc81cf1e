"""SmolVLM-256M on a world in which only the picture tells the right action, with the trainer's default settings.

python -m benchmarks.signposts            # adds a line to --results
python -m benchmarks.signposts --blank    # the control, in which every picture is grey

A walk has two forks of three ways, so chance is 1/9. At each stands a sign whose colour tells the way. Signs differ
in shape, shade, size, place and background, and no test sign is ever trained on.
"""

import argparse
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.records import add_record
from trl_agents import ShadowConfig, ShadowTrainer, TimeStep
from trl_agents._utils.images import in_blocks, trl_block

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WAYS = ("north", "east", "west")
COLOURS = ((210, 40, 40), (40, 170, 60), (50, 80, 220))
FORKS = 2
# The numbers of each split's signs, and how many tasks it has.
SPLITS = {"train": (range(45), 480), "validation": (range(3000, 3018), 32), "test": (range(6000, 6036), 100)}


def draw_sign(number: int) -> Image.Image:
    rng = random.Random(number)
    colour = tuple(value + rng.randint(-30, 30) for value in COLOURS[number % len(WAYS)])
    grey = rng.randint(190, 255)
    picture = Image.new("RGB", (64, 64), (grey, grey, grey))
    radius = rng.randint(16, 26)
    x = rng.randint(radius, 64 - radius)
    y = rng.randint(radius, 64 - radius)
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), rng.choice([3, 4, 6, 32]), rng.randrange(360), colour)
    return picture


class Signposts:
    """A wrong way ends the walk."""

    def __init__(self, blank: bool = False) -> None:
        self._blank = blank

    def reset(self, signs: list[int], **_: Any) -> TimeStep:
        self._signs = signs
        return TimeStep("", WAYS, goal="Get home.", success=False, images=[self._picture()])

    def step(self, action: str) -> TimeStep:
        if action != WAYS[self._signs[0] % len(WAYS)]:
            return TimeStep("Lost.", terminated=True, success=False)
        self._signs = self._signs[1:]
        if not self._signs:
            return TimeStep("Home.", reward=1.0, terminated=True, success=True)
        return TimeStep("", WAYS, images=[self._picture()])

    def _picture(self) -> Image.Image:
        return Image.new("RGB", (64, 64), "grey") if self._blank else draw_sign(self._signs[0])


def tasks(split: str) -> Dataset:
    signs, count = SPLITS[split]
    rng = random.Random(split)
    return Dataset.from_list([{"task_id": f"{split}/{n}", "signs": rng.choices(signs, k=FORKS)} for n in range(count)])


def plain_agreement(folder: str, trainer: ShadowTrainer, split: str) -> float:
    """The share of a few steps at which transformers alone, from the saved folder, takes the trainer's action."""
    model = AutoModelForImageTextToText.from_pretrained(folder)
    processor = AutoProcessor.from_pretrained(folder)
    episodes, _ = trainer.evaluate_episodes(tasks(split).select(range(2)))
    agreed = []
    for step in (step for episode in episodes for step in episode.steps):
        assert step.decision.chat is not None
        chat = [in_blocks(message, trl_block) for message in step.decision.chat.messages]
        chat[0]["content"] = [{"type": "text", "text": chat[0]["content"]}]
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        with torch.no_grad():
            logits = model(**inputs).logits[0, -1]
        firsts = [processor.tokenizer.encode(way, add_special_tokens=False)[0] for way in WAYS]
        agreed.append(WAYS[int(logits[firsts].argmax())] == step.action)
    return sum(agreed) / len(agreed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blank", action="store_true")
    parser.add_argument("--rollouts", type=int, default=24)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--output_dir", help="By default, a temporary folder.")
    parser.add_argument("--results", type=Path, default=Path("outputs/benchmarks/signposts.jsonl"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output_dir or scratch
        config = ShadowConfig(folder, max_rollouts=options.rollouts, seed=options.seed, disable_tqdm=True)
        trainer = ShadowTrainer(MODEL, config, tasks("train"), environment_factory=partial(Signposts, options.blank))
        before = trainer.evaluate(tasks(options.split))["eval_success_rate"]
        trainer.train()
        after = trainer.evaluate(tasks(options.split))["eval_success_rate"]
        record = {
            "blank": options.blank,
            "split": options.split,
            "success_before": before,
            "success_after": after,
            "rollouts": trainer.progress.rollouts,
            "cpu_seconds": round(time.process_time()),
            "threads": torch.get_num_threads(),
            "seed": options.seed,
            "chosen": trainer.args.chosen,
        }
        print(record, flush=True)
        trainer.save_model(folder)
        if not options.blank:
            record["same_actions_with_plain_transformers"] = plain_agreement(folder, trainer, options.split)
    add_record(options.results, record)


if __name__ == "__main__":
    main()
