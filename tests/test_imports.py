import subprocess
import sys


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
