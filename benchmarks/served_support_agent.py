"""The agent recipe's own agent on its test tasks, with the saved model behind `transformers serve`.

python -m benchmarks.served_support_agent FOLDER [--tasks 96]
"""

import argparse
import asyncio
import runpy
from pathlib import Path

from agents import AgentsException

from benchmarks.served_agent import transformers_serve


async def count_solved(recipe, base_url, model, tasks):
    solved = 0
    for task in tasks.remove_columns("task_id"):
        try:
            solved += await recipe["serve_customer"](base_url, "none", **task, model=model)
        except AgentsException as error:
            print(f"Not solved: {error}")
    return solved


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="an output folder of recipes/shadow_agent.py")
    parser.add_argument("--tasks", type=int, default=96)
    options = parser.parse_args()
    recipe = runpy.run_path(str(Path(__file__).parents[1] / "recipes/shadow_agent.py"))
    tasks = recipe["requests"]("test").select(range(options.tasks))
    with transformers_serve(options.folder) as base_url:
        solved = asyncio.run(count_solved(recipe, base_url, options.folder, tasks))
    print(f"Behind the server, the agent solved {solved} of {len(tasks)} tasks.")


if __name__ == "__main__":
    main()
