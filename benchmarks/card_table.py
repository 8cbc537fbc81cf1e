"""Prints docs/gpus.md's table of the cards that fit the papers' presets: `python -m benchmarks.card_table`."""

import contextlib
import io
import runpy
from functools import cache
from pathlib import Path

from trl import ModelConfig

from trl_agents import ShadowConfig
from trl_agents.recipes import parse_recipe

MODELS = ("Qwen2.5-0.5B-Instruct", "Qwen2.5-1.5B-Instruct", "Qwen2.5-7B-Instruct")
GIGABYTES = (80, 40, 24, 16)
COUNTS = (1, 2, 4, 8)


@cache
def paper_preset(recipe: str) -> dict:
    return runpy.run_path(str(Path(__file__).parents[1] / f"recipes/{recipe}.py"))["PAPER"]


def fits(recipe: str, model: str, lora: bool, count: int, gigabytes: int) -> bool:
    flags = f"--dry_run --preset gpu --model_name_or_path Qwen/{model} --use_peft {lora} --use_vllm false"
    flags += f" --gpu_memory {gigabytes} --gpus {count} --zero_stage {3 if count > 1 else 0}"
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            parse_recipe((ShadowConfig, ModelConfig), paper_preset(recipe), {}, flags.split())
    except SystemExit as ending:
        return ending.code == 0
    raise AssertionError("a dry run ends the program")


def smallest_cards(model: str, lora: bool) -> str:
    """For each number of cards the smallest that fit, where those are smaller than for fewer."""
    sizes = list(GIGABYTES)
    found = []
    for count in COUNTS:
        smallest = None
        while sizes and all(fits(one, model, lora, count, sizes[0]) for one in ("shadow_webshop", "shadow_alfworld")):
            smallest = sizes.pop(0)
        if smallest:
            found.append(f"{count} \N{MULTIPLICATION SIGN} {smallest}")
    return ", ".join(found)


def table() -> str:
    lines = ["| model | all weights | LoRA |", "| --- | --- | --- |"]
    for model in MODELS:
        lines.append(f"| {model} | {smallest_cards(model, lora=False)} | {smallest_cards(model, lora=True)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
