"""WebShop: steps a second on the small shop, and a generated catalogue of the full one's size."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def webshop_steps(options):
    """random play of 1,000 test and validation goals, once each and for at most 15 steps, resets included"""
    from trl_agents.envs import WebShop

    shop, rng, steps = WebShop(options.webshop_dir), random.Random(0), 0
    tasks, environment = [*shop.tasks("test"), *shop.tasks("validation")], shop()
    start = time.perf_counter()
    for task in tasks:
        state, limit = environment.reset(**task), steps + 15
        while not state.terminated and steps < limit:
            state, steps = environment.step(rng.choice(state.actions)), steps + 1
    print(f"  {steps / (time.perf_counter() - start):,.0f} steps a second")


def generate(small, folder, count):
    """Copies of the real products, so that words are as common as they really are, each with rare words of its own."""
    from trl_agents.envs.webshop import files

    products, notes = (json.loads(files.locate(name, small).read_bytes()) for name in files.CATALOGUES["small"])
    # The real file has fields that the shop ignores, and comes to 4.6 KB a product.
    filler = "x" * (4640 - len(json.dumps(products)) // len(products))
    templates = [
        json.dumps({**p, "asin": "@ASIN@", "name": f"{p['name']} @WORDS@", "ignored": filler}) for p in products
    ]
    annotations = [json.dumps(notes.get(product["asin"], {})) for product in products]
    rng = random.Random(0)
    with (folder / files.FULL_PRODUCTS).open("w") as items, (folder / files.FULL_ATTRIBUTES).open("w") as attributes:
        for number in range(count):
            asin, which, words = f"G{number:09d}", number % len(products), f"m{number:x} b{rng.randrange(200_000)}"
            items.write("[,"[number > 0] + templates[which].replace("@ASIN@", asin).replace("@WORDS@", words))
            attributes.write(f'{"{,"[number > 0]}"{asin}": {annotations[which]}')
        items.write("]")
        attributes.write("}")


def webshop_catalogue(options):
    """built in one process, then opened and searched in another"""
    from trl_agents.envs import WebShop

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        generate(options.webshop_dir and Path(options.webshop_dir), folder, options.products)
        queries = list(WebShop(options.webshop_dir).tasks("test")["instruction"])[:200]
        (folder / "queries.json").write_text(json.dumps(queries))
        print(
            f"  {options.products:,} products in {(folder / 'items_shuffle.json').stat().st_size / 1e9:.1f} GB",
            flush=True,
        )
        for stage in ("build", "use"):
            subprocess.run([sys.executable, __file__, stage, folder], check=True)
        print(f"  the cache takes {sum(path.stat().st_size for path in folder.glob('cache/*/*/*')) / 1e9:.1f} GB")


def in_own_process(stage, folder):
    began = time.perf_counter()
    from trl_agents.envs import WebShop

    imported = time.perf_counter()
    shop = WebShop(folder, catalogue="full", cache_dir=folder / "cache")
    seconds = time.perf_counter() - imported
    if stage == "build":
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e6
        print(f"  built in {seconds:.0f} s, with a peak of {peak:.1f} GB")
        return
    environment, times = shop(), []
    environment.reset("", "G000000000")
    for query in json.loads((folder / "queries.json").read_text()):
        shop._shop.index.search.cache_clear()
        start = time.perf_counter()
        environment.step(f"search[{query}]")
        times.append(1000 * (time.perf_counter() - start))
    private = sum(mapped.anonymous for mapped in psutil.Process().memory_maps()) / 1e6
    print(
        f"  opened in {seconds:.2f} s, after {imported - began:.1f} s of imports; {private:.0f} MB of private memory"
    )
    print(f"  whole instructions as searches: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms")


if __name__ == "__main__":
    in_own_process(sys.argv[1], Path(sys.argv[2]))
