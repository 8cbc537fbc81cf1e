"""The full catalogue's stream and cache, on small files under its names."""

import json
import os
import pickle
import subprocess
import sys

import pytest

from tests.envs.test_webshop import PRODUCTS, write_shop
from trl_agents.envs import WebShop
from trl_agents.envs.webshop import files, postings, store


def write_full(folder, **options):
    write_shop(folder, **options)
    for small, full in zip(*files.CATALOGUES.values(), strict=True):
        (folder / full).write_bytes((folder / small).read_bytes())
    return folder


def open_full(folder, **options):
    return WebShop(folder, catalogue="full", cache_dir=folder / "cache", **options)


def contents(shop):
    tasks = [shop.tasks(split).to_list() for split in ("train", "validation", "test")]
    return dict(shop._shop.products), tasks, [shop._shop.index.search(task["instruction"]) for task in tasks[0][:50]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_cache_gives_the_shop_that_memory_does(tmp_path, monkeypatch, encoding):
    expected = contents(WebShop(write_full(tmp_path, encoding=encoding), seed=5))
    monkeypatch.setattr(postings, "_TERMS_IN_A_BATCH", 3)
    monkeypatch.setattr(postings, "_CHUNK_CACHE_SIZE", 3)
    open_full(tmp_path)
    monkeypatch.delattr(store, "_index")
    assert contents(open_full(tmp_path, seed=5)) == expected


def test_the_real_products_come_through_the_stream_unchanged(tmp_path, reference_data, monkeypatch):
    for small, full in zip(*files.CATALOGUES.values(), strict=True):
        (tmp_path / full).symlink_to(reference_data / "webshop" / small)
    monkeypatch.setattr(postings, "_TERMS_IN_A_BATCH", 10_000)
    full, small = open_full(tmp_path), WebShop(reference_data / "webshop")
    assert full.tasks("test").to_list() == small.tasks("test").to_list() and len(full.tasks("validation")) == 1000
    assert all(full._shop.index.search(q) == small._shop.index.search(q) for q in small.tasks("test")["instruction"])


def test_a_worker_is_sent_the_name_of_the_cache_and_no_products(tmp_path):
    sent = pickle.dumps((shop := open_full(write_full(tmp_path))).with_expert())
    assert PRODUCTS[0]["name"].strip().encode() not in sent and contents(pickle.loads(sent)) == contents(shop)


def test_a_changed_source_or_a_damaged_cache_is_built_again(tmp_path):
    open_full(write_full(tmp_path))
    source = tmp_path / files.FULL_PRODUCTS
    source.write_text(json.dumps([PRODUCTS[0] | {"name": "Renamed"}]))
    assert [product.title for product in open_full(tmp_path)._shop.products.values()] == ["Renamed"]
    for name in ("records.bin", "weights.npy"):
        (path,) = tmp_path.glob(f"cache/*/*/{name}")
        os.truncate(path, 9)
        assert open_full(tmp_path)._shop.index.search("renamed")[0].title == "Renamed"


@pytest.mark.slow
def test_of_several_processes_that_start_at_once_one_builds(tmp_path):
    program = """
import sys, time
from trl_agents.envs import WebShop
from trl_agents.envs.webshop import store
index = store._index
store._index = lambda *arguments: time.sleep(1) or index(*arguments)
print("ready", flush=True), input()
print(len(WebShop(sys.argv[1], catalogue="full", cache_dir=sys.argv[1] + "/cache").tasks("train")))
"""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    processes = [subprocess.Popen([sys.executable, "-c", program, write_full(tmp_path)], **pipes) for _ in range(3)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3
    for process in processes:
        print(file=process.stdin, flush=True)
    outputs = [process.communicate(timeout=60)[0] for process in processes]
    assert all(output.endswith("4\n") for output in outputs) and "".join(outputs).count("Indexing") == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-30], "not a valid JSON list in UTF-8"),
        (lambda _: "{}", "no products"),
        (lambda text: text.encode("utf-16-le").decode("latin-1"), "not a valid JSON list in UTF-8"),
        (lambda _: " [ ] ", "no products"),
    ],
)
def test_a_bad_file_is_named_and_leaves_no_cache(tmp_path, spoil, message):
    source = write_full(tmp_path) / files.FULL_PRODUCTS
    source.write_text(spoil(source.read_text(encoding="utf-8")), encoding="utf-8")
    for _ in range(2):
        with pytest.raises(ValueError, match=rf"items_shuffle\.json.*{message}"):
            open_full(tmp_path)
