"""Runs a script, or `-m` a module, without DeepSpeed's build of an optional C++ extension, which takes minutes."""

import runpy
import sys

import deepspeed.ops

deepspeed.ops.__compatible_ops__ = {}
if sys.argv[1] == "-m":
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
