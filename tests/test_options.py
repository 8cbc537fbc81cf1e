"""What tells the code of two runs or evaluations apart, and what does not."""

import runpy

import pytest

from trl_agents._utils.fingerprints import options_checksum

IMPORTS = "import argparse, dataclasses, functools, itertools, pathlib, types\n"
# Each is a script that defines `part`, and is run with two values in the place of X.
OPTIONS = {
    "an argument that is read": "args = argparse.Namespace(bonus=X)\npart = lambda: [args.bonus for _ in 'a']",
    "a namespace passed on": "args = argparse.Namespace(bonus=X)\nf = lambda a: a.bonus\npart = lambda: f(args)",
    "a module's setting": "settings = types.ModuleType('mine')\nsettings.EASY = X\npart = lambda: settings.EASY",
    "a helper's method": "class Game:\n  def won(self): return X\npart = lambda: Game().won()",
    "a helper's property": "class Game:\n  @property\n  def won(self): return X\npart = lambda: Game().won",
    "a cached helper": "@functools.cache\ndef won(): return X\npart = lambda: won()",
    "an item read by name": "CONFIG = dict(bonus=X)\npart = lambda: CONFIG.get('bonus')",
    "a list in the source": "WORDS = ['a', X]\npart = lambda word: word in WORDS",
    "a dict passed whole": "CONFIG = dict(bonus=X)\npart = lambda: print(CONFIG)",
    "a table that is looked up": "T = dict(a=X)\ndef part(out, key):\n  out[key] = T[key]\n  out.update(T)",
    "a list that was computed": "WORDS = list(range(X))\npart = lambda out: [out.append(one) for one in WORDS]",
    "a class's list": "class part:\n  words = [X]",
    "a path": "DATA = pathlib.Path('X')\npart = lambda: DATA.read_text()",
    "a constructor's list": "class Judge:\n  def __init__(self, words): self.words = words\npart = Judge([X])",
}
NO_OPTIONS = {
    "a global named as an attribute": "level = X\npart = lambda env: env.level",
    "an argument that is not read": "args = argparse.Namespace(out=X, bonus=1)\npart = lambda: args.bonus",
    "arguments passed whole": "part = functools.partial(lambda a: a.bonus, argparse.Namespace(out=X, bonus=1))",
    "an unread field": "@dataclasses.dataclass\nclass C:\n  out: int\n  n: int\nc = C(X, 1)\npart = lambda: c.n",
    "a seed": "seed = X\npart = lambda: seed",
    "a cache": "CACHE = {}\nCACHE[X] = 1\npart = lambda key: CACHE.setdefault(key, 0)",
    "a seed in a dict passed whole": "CONFIG = dict(seed=X, bonus=1)\npart = lambda: print(CONFIG)",
    "an item beside a missing one": "CONFIG = dict(out=X)\npart = lambda: CONFIG.get('bonus')",
    "a cache by key": "C = dict(a=X)\ndef part(key):\n  if key not in C: C[str(key)] = 1\n  return C[key]",
    "counts by key": "C = dict(a=X)\ndef part(key):\n  C[key] += 1",
    "logs by key": "C = dict(a=[X])\ndef note(key): C[key].append(1)\npart = lambda: (len(C), note('a'))",
    "a log in a closure": "part = (lambda log: lambda: log.append(0))([0] * X)",
    "a class's log": "class part:\n  log = []\npart.log.append(X)",
    "a counter": "calls = X\ndef count():\n  global calls\n  calls += 1\npart = lambda: (calls, count())",
    "a counter in a dict": "N = {}\nN['calls'] = X\ndef part():\n  N['calls'] += 1\n  return N['calls']",
    "a counter in a namespace": "n = types.SimpleNamespace(calls=X)\ndef part():\n  n.calls += 1\n  return n.calls",
    "an iterator": "calls = itertools.count(X)\npart = lambda: next(calls)",
    "an object's state": "class J:\n  def __call__(self): self.calls += 1\npart = J()\npart.calls = X\npart.log = [X]",
}


@pytest.mark.parametrize("kind", OPTIONS | NO_OPTIONS)
def test_options_count_and_state_does_not(tmp_path, kind):
    def checksum_with(value):
        script = tmp_path / "script.py"
        source = (OPTIONS | NO_OPTIONS)[kind].replace("X", str(value))
        script.write_text(f"{IMPORTS}{source}\nchecksum = options_checksum(part)")
        return runpy.run_path(str(script), {"options_checksum": options_checksum}, "__main__")["checksum"]

    assert checksum_with(1) == checksum_with(1)
    assert (checksum_with(1) != checksum_with(2)) == (kind in OPTIONS)
