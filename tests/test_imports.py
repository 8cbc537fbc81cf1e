import ast
import graphlib
import inspect
import subprocess
import sys
from pathlib import Path

import trl_agents

PACKAGE = Path(trl_agents.__file__).parent
# A part may import only from the lines above its own.
LAYERS = (
    "episodes",
    "_utils",
    "storage",
    "credit envs models",
    "pocket policy",
    "reflection rollout",
    "agent objectives",
    "evaluation trainers",
    "recipes report",
    "cli",
    "__main__",
)


def test_environments_credit_and_help_do_not_import_torch():
    program = """
import contextlib, sys
import trl_agents, trl_agents.cli, trl_agents.credit, trl_agents.envs
trl_agents.envs.WebShop.demo()(), trl_agents.envs.BabyAI()()
with contextlib.suppress(SystemExit):
    trl_agents.cli.main(["demo", "--help"])
sys.exit("torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--output_dir" in result.stdout


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    heights = {part: height for height, layer in enumerate(LAYERS) for part in layer.split()}
    # The top package lies above them all.
    heights |= dict.fromkeys([*trl_agents.__all__, "__version__"], len(LAYERS))
    wrong = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("trl_agents.")}
        wrong += [f"{path} imports {part}" for part in used - {own} if heights[part] >= heights[own]]
    assert not wrong


def test_no_modules_import_each_other_in_a_circle():
    names = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): path for name, path in names.items()}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)} & modules.keys()
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_each_method_that_the_seam_overrides_exists_upstream_and_takes_the_same_arguments():
    from trl import GRPOTrainer

    from trl_agents.trainers.trl_seam import TRLSeam

    seams = TRLSeam.__mro__[: TRLSeam.__mro__.index(GRPOTrainer)]
    methods = [(name, one) for seam in seams for name, one in vars(seam).items() if inspect.isfunction(one)]
    marked = [(name, one) for name, one in methods if getattr(one, "__override__", False)]
    assert {name for name, _ in marked} == {name for name, _ in methods if hasattr(GRPOTrainer, name)} - {"__init__"}
    for name, method in marked:
        upstream = inspect.signature(getattr(GRPOTrainer, name)).parameters.values()
        named = [one for one in upstream if one.kind is one.POSITIONAL_OR_KEYWORD]
        inspect.signature(method).bind(*named)


def test_only_the_seam_touches_the_private_parts_of_trl_and_trainer():
    from trl import GRPOTrainer

    private = {name for name in dir(GRPOTrainer) if name.startswith("_") and not name.endswith("__")}
    users = {
        path.parent.name
        for path in PACKAGE.glob("trainers/**/*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if getattr(node, "attr", None) in private or (isinstance(node, ast.FunctionDef) and node.name in private)
    }
    assert users == {"trl_seam"}
