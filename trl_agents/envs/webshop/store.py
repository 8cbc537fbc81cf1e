"""A catalogue as a few arrays, held in memory for a small shop and memory-mapped from a cache for a large one."""

import io
import json
import logging
import os
import shutil
from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from trl_agents._utils.hashing import checksum, derive_seed
from trl_agents.envs.webshop import files
from trl_agents.envs.webshop.analysis import document, terms
from trl_agents.envs.webshop.catalogue import Product, count_synthetic_goals, read_products, restore_product
from trl_agents.envs.webshop.postings import IndexBuilder, Lookup, Postings

logger = logging.getLogger(__name__)

# Increment this whenever the arrays or the text analysis change.
_CACHE_VERSION = 1
_RECORDS = "records.bin"

Arrays = dict[str, NDArray]


class Store(Mapping[str, Product]):
    """The products by asin, in the file's order, and their search index.

    Attributes:
        folder: The memory-mapped cache folder, if any.
        goal_counts: How many synthetic goals each product has.
    """

    def __init__(self, source: Arrays | Path, seed: int) -> None:
        self._source = source
        self._seed = seed
        self.folder = source if isinstance(source, Path) else None
        arrays = _mapped(source) if isinstance(source, Path) else source
        self._records = arrays["records"]
        self._offsets = arrays["offsets"]
        self.goal_counts = arrays["goal_counts"]
        self.asins = Lookup(arrays["asin_hashes"], arrays["asin_numbers"])
        self.terms = Lookup(arrays["term_hashes"], arrays["term_numbers"])
        self.postings = Postings(starts=arrays["starts"], documents=arrays["documents"], weights=arrays["weights"])
        self.at = lru_cache(maxsize=2048)(self._read)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker receives only the cache's path, and maps the same memory pages.
        return Store, (self._source, self._seed)

    def __len__(self) -> int:
        return len(self.goal_counts)

    def __iter__(self) -> Iterator[str]:
        return (self.at(number).asin for number in range(len(self)))

    def __getitem__(self, asin: str) -> Product:
        number = self.asins.find(asin)
        if number is None or self.at(number).asin != asin:
            raise KeyError(asin)
        return self.at(number)

    def checksum(self) -> str:
        return checksum([self._records.data])

    def _read(self, number: int) -> Product:
        start, end = self._offsets[number : number + 2]
        return restore_product(json.loads(self._records[start:end].tobytes()), self._seed)


def in_memory(records: Iterable[Mapping[str, Any]], annotations: Mapping[str, Any], seed: int, source: str) -> Store:
    buffer = io.BytesIO()
    arrays = _index(records, annotations, source, buffer)
    return Store(arrays | {"records": np.frombuffer(buffer.getvalue(), np.uint8)}, seed)


def cached(product_file: Path, attribute_file: Path, cache_dir: Path, seed: int) -> Store:
    """Memory-map the cache of these files, building it first if they are new or changed. Other processes wait."""
    sources = [path.resolve() for path in (product_file, attribute_file)]
    home = cache_dir / f"{derive_seed(*map(str, sources)):016x}"
    stamps = [figure for path in sources for figure in (path.stat().st_size, path.stat().st_mtime_ns)]
    folder = home / f"{derive_seed(_CACHE_VERSION, *stamps):016x}"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")):
        try:
            return Store(folder, seed)
        except (OSError, ValueError, KeyError, EOFError):
            logger.warning(f"Indexing {product_file} into {home}. This is done once, and can take some minutes.")
        # This also removes the caches of older versions of the files, and the remains of an interrupted build.
        shutil.rmtree(home)
        scratch = home / "building"
        scratch.mkdir(parents=True)
        with (scratch / _RECORDS).open("wb") as output:
            annotations = files.read_json(attribute_file, dict)
            arrays = _index(files.stream_list(product_file), annotations, str(product_file), output)
        for name, values in arrays.items():
            np.save(scratch / f"{name}.npy", values)
        os.rename(scratch, folder)
        return Store(folder, seed)


def _index(records: Iterable[Any], annotations: Mapping[str, Any], source: str, output: IO[bytes]) -> Arrays:
    """Index the products in one pass. Each is written to `output` rather than kept in memory."""
    builder = IndexBuilder(terms)
    asins = []
    offsets = array("q", [0])
    goal_counts = array("q")
    for product, fields in read_products(records, annotations, source):
        offsets.append(offsets[-1] + output.write(json.dumps(fields, separators=(",", ":")).encode()))
        asins.append(product.asin)
        goal_counts.append(count_synthetic_goals(product))
        builder.add(document(product))
    vocabulary, postings = builder.finish()
    asin_lookup = Lookup.of(asins)
    return {
        "offsets": np.array(offsets),
        "goal_counts": np.array(goal_counts),
        "asin_hashes": asin_lookup.hashes,
        "asin_numbers": asin_lookup.numbers,
        "term_hashes": vocabulary.hashes,
        "term_numbers": vocabulary.numbers,
        **postings._asdict(),
    }


def _mapped(folder: Path) -> Arrays:
    arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.glob("*.npy")}
    return arrays | {"records": np.asarray(np.memmap(folder / _RECORDS, np.uint8, "r", shape=arrays["offsets"][-1]))}
