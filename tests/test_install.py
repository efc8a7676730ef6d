"""The wheel works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import PPO_SCRIPTS, ROOT, SHIPPED, TINY, result


@pytest.mark.slow
def test_the_installed_commands_find_the_shipped_detector_and_agent():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "results", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", "site", "./source"], check=True)
    shutil.rmtree("source")
    commands = {script.SCRIPT.replace("_", "-") for script in PPO_SCRIPTS} | {
        "space-pretrain",
        "focus-dreamer",
        "focus-continuous",
        "ocarl-report",
    }
    assert {path.name for path in Path("site/bin").iterdir()} == commands
    assert {x.name for x in Path("site/ocarl_weights").glob("*.pt")} == {x.name for x in SHIPPED.glob("*.pt")}
    subprocess.run(["site/bin/ocarl-ppo", *TINY.split()], check=True, env=os.environ | {"PYTHONPATH": "site"})
    assert result()["script"] == "ocarl_ppo"
    watch = ["site/bin/ocarl-ppo", "--pretrained", "--eval-episodes", "2"]
    assert "Hunter-Z4C4-v0" in subprocess.check_output(watch, text=True, env=os.environ | {"PYTHONPATH": "site"})
    for command in (["cnn-ppo", *TINY.split(), "--env-id", "CartPole-v1", "--run-dir", "other"], ["ocarl-report", "."]):
        subprocess.run([f"site/bin/{command[0]}", *command[1:]], check=True, env=os.environ | {"PYTHONPATH": "site"})
    assert "| OCARL" in Path("runs/report/report.md").read_text()
