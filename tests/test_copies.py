"""The scripts repeat each other on purpose. These tests keep the copies identical and each script alone."""

import ast
import difflib
import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import focus_continuous
import focus_dreamer
import space_pretrain
from helpers import PPO_SCRIPTS, ROOT, SHIPPED, TINY, TINY_FOCUS, result

SCRIPTS = [*PPO_SCRIPTS, focus_dreamer, focus_continuous, space_pretrain]
# A robot has other inputs, actions and measures than a game.
ROBOTS_OWN = {"Sizes", "SIZES", "RSSM", "ObjectDecoder", "WorldModel", "ActorCritic", "Player", "Replay", "Learner"}
ROBOTS_OWN |= {"record", "conclude", "result_without_training", "load_pretrained", "fine_tuning_defaults"}
EACH_SCRIPTS_OWN = {"Settings", "Args", "PRESETS", "Agent", "NETWORK", "make_agent", "load_agent", "may_differ"}
EACH_FAMILYS_OWN = {"train", "prepare", "evaluate", "conclude", "parse_args", "last_checkpoint"}
SPACES_OWN = {"earlier_run", "over_begun_run"}  # it has no --eval-only
every_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.SCRIPT)


def definitions(script):
    """Top-level name -> its lines, decorators and comments included."""
    text, found = Path(script.__file__).read_text(), {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
            name = getattr(node, "name", None) or ast.unparse(getattr(node, "target", None) or node.targets[0])
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            found[name] = text.splitlines()[first - 1 : node.end_lineno]
    return found


@pytest.mark.parametrize(("a", "b"), list(itertools.combinations(SCRIPTS, 2)), ids=lambda script: script.SCRIPT)
def test_same_name_same_text(a, b):
    own = EACH_SCRIPTS_OWN | (set() if b in PPO_SCRIPTS else EACH_FAMILYS_OWN)
    own |= SPACES_OWN if b is space_pretrain else set()
    own |= ROBOTS_OWN if focus_continuous in (a, b) else set()
    ours, theirs = definitions(a), definitions(b)
    shared = sorted(ours.keys() & theirs.keys() - own)
    assert {"Run", "admit", "store", "main"} <= set(shared)
    diffs = [
        difflib.unified_diff(ours[x], theirs[x], f"{a.SCRIPT}.{x}", f"{b.SCRIPT}.{x}", lineterm="") for x in shared
    ]
    if diff := "\n".join(itertools.chain(*diffs)):
        pytest.fail(f"these copies differ:\n{diff}", pytrace=False)


def test_a_shared_flag_has_one_default_and_the_presets_differ_only_in_what_was_searched():
    searched = {
        "paper": set(),
        "quick": {"learning_rate", "ent_coef"},
        "impala": {"learning_rate", "ent_coef"},
        "crafter": {"learning_rate"},
    }
    for a, b in itertools.combinations(PPO_SCRIPTS, 2):
        for preset, free in searched.items():
            ours, theirs = (vars(script.parse_args(["--preset", preset])) for script in (a, b))
            differing = {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
            assert differing <= free | {"run_dir", "preset_values"}


@every_script
def test_no_script_carries_a_flag_or_a_definition_that_it_does_not_use(script):
    text = Path(script.__file__).read_text()
    used = {
        node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    }
    used.add("load_agent")  # for users
    assert [name for name in definitions(script) if name.isidentifier() and name not in used] == []
    text += (ROOT / ("ocarl_games/robot.py" if script is focus_continuous else "hunter_env.py")).read_text()
    flags = vars(script.Args()).keys() - {"preset_values"}  # which is stored for the report
    assert [name for name in flags if not re.search(rf"(args|today)\.{name}\b", text)] == []


@pytest.mark.slow
def test_each_script_for_hunter_runs_with_only_hunter_env_and_the_weights_beside_it():
    shutil.copy(ROOT / "hunter_env.py", ".")
    shutil.copytree(SHIPPED, "ocarl_weights")
    flags = {script.SCRIPT: TINY for script in PPO_SCRIPTS} | {"focus_dreamer": TINY_FOCUS}
    flags["space_pretrain"] = "--num-frames 500 --train-steps 150"
    one_by_one = f"""
import os, shutil, sys
for name, flags in {flags}.items():
    shutil.copy(os.path.join({str(ROOT)!r}, name + ".py"), ".")
    sys.path_importer_cache.clear()
    __import__(name).main([*flags.split(), "--run-dir", "run-" + name])
    os.remove(name + ".py")
    del sys.modules[name]
"""
    subprocess.run([sys.executable, "-E", "-c", one_by_one], check=True)
    assert [result(f"run-{name}")["script"] for name in flags] == list(flags)


def test_scripts_share_hunter_env_alone_and_only_it_knows_the_other_games():
    for path in ROOT.glob("*.py"):
        imported = set(re.findall(r"(?m)^\s*(?:import|from) (\w+)", path.read_text()))
        assert imported & {"ocarl_games", *(x.stem for x in ROOT.glob("*.py"))} <= {"hunter_env"}
