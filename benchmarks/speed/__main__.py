"""The figures of benchmarks/results/speed.md. Run it on an idle machine.

python -m benchmarks.speed --alfworld_dir FOLDER --webshop_dir FOLDER [--parts NAME ...]
"""

import argparse
import os
import platform

from benchmarks.speed import against_grpo, credit, harness, host, images, model_work, pacing, packs, shop

PARTS = [
    against_grpo.against_grpo_trainer,
    harness.through_the_server,
    model_work.shadow_update,
    model_work.ricol_babyai,
    model_work.ricol_alfworld,
    model_work.choose_rollout,
    model_work.generate_rollout,
    images.repeated_frames,
    host.zero3_pass,
    host.host_iteration,
    packs.pack_preparation,
    packs.sharing_never_loses,
    pacing.uneven_environments,
    credit.credit,
    shop.webshop_steps,
    shop.webshop_catalogue,
]

if __name__ == "__main__":
    names = [part.__name__ for part in PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alfworld_dir", help="the folder with json_2.1.1, or 'demo' for the built-in games")
    parser.add_argument("--webshop_dir", help="the folder with the 1,000-product shop")
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--products", type=int, default=1_180_000, help="in the generated catalogue")
    parser.add_argument("--update_samples", type=int, default=32, help="of an update's 256, for shadow_update")
    parser.add_argument("--episode_steps", type=int, default=4, help="for generate_rollout")
    parser.add_argument("--against", metavar="FOLDER", help="another checkout, for zero3_pass and host_iteration")
    parser.add_argument("--tasks", type=int, default=16, help="of 8 episodes each, for host_iteration")
    parser.add_argument("--use_peft", action="store_true", help="for host_iteration")
    parser.add_argument("--tool_agent", default="outputs/benchmarks/tool_agent", help="made there if it is missing")
    parser.add_argument("--profile", action="store_true", help="for against_grpo_trainer: ours alone, by operator")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, {platform.machine()}")
    for part in PARTS:
        if part.__name__ in options.parts:
            print(f"\n{part.__name__}: {part.__doc__}", flush=True)
            part(options)
