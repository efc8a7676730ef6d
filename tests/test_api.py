"""A program written against a release keeps working: no name, argument, flag or env id is lost.

`PYTHONPATH=. python tests/test_api.py` adds today's names to the fixture. Nothing is ever taken out of it.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import gymnasium as gym
import pytest

ROOT = Path(__file__).parent.parent
FIXTURE = ROOT / "tests" / "fixtures" / "api.json"
RELEASED = json.loads(FIXTURE.read_text())


def arguments(function):
    """Its parameters in order, with `=` after each that has a default."""
    parameters = inspect.signature(function).parameters.values()
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [stars.get(x.kind, "") + x.name + ("" if x.default is x.empty else "=") for x in parameters]


def public_names(module):
    """Each public name that the module defines, and each public member of its classes -> its arguments, or None."""
    names = []
    for node in ast.parse(Path(module.__file__).read_text()).body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names += [x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
            members = [x.name for x in node.body if isinstance(x, ast.FunctionDef) and isinstance(node, ast.ClassDef)]
            names += [f"{node.name}.{member}" for member in members]
    found = {name: look_up(module, name) for name in names if not re.search(r"(^|\.)_(?!_init__)", name)}
    return {name: arguments(x) if inspect.isfunction(x) else None for name, x in found.items()}


def look_up(module, dotted):
    for name in dotted.split("."):
        module = getattr(module, name)
    return module


def flags(module):
    return [field.name for field in dataclasses.fields(module.Args)] if hasattr(module, "Args") else []


def accepts(now, then):
    """Whether every call that fitted the arguments `then` fits those of `now`."""
    kept = len(now) >= len(then) and all(new in (old, f"{old}=") for new, old in zip(now, then, strict=False))
    return kept and all(new.endswith("=") or new.startswith("*") for new in now[len(then) :])


def test_the_rule_for_arguments():
    assert accepts(["a", "b=", "c="], ["a", "b"])
    assert not any(accepts(now, ["a", "b="]) for now in (["a"], ["a", "b"], ["b=", "a"], ["a", "b=", "c"]))


@pytest.mark.parametrize("name", RELEASED["modules"])
def test_released_names_arguments_and_flags_remain(name):
    module, released = importlib.import_module(name), RELEASED["modules"][name]
    for dotted, then in released["names"].items():
        found = look_up(module, dotted)
        assert then is None or accepts(arguments(found), then), dotted
    assert set(released["flags"]) <= set(flags(module))


@pytest.mark.parametrize("env_id", RELEASED["env_ids"])
def test_released_env_ids_remain(env_id):
    assert gym.make(f"hunter_env:{env_id}").observation_space.shape == (64, 64, 3)


if __name__ == "__main__":
    for path in sorted(set(ROOT.glob("*.py")) - {ROOT / "crafter_fast.py"}):  # which only hunter_env.py imports
        module = importlib.import_module(path.stem)
        released = RELEASED["modules"].setdefault(path.stem, {"names": {}, "flags": []})
        released["names"] |= public_names(module)
        released["flags"] = list(dict.fromkeys(released["flags"] + flags(module)))
    ours = [x for x, spec in gym.registry.items() if str(spec.entry_point).startswith("hunter_env:")]
    RELEASED["env_ids"] = sorted({*RELEASED["env_ids"], *ours})
    FIXTURE.write_text(re.sub(r"\n {5}|\n {4}(?=\])", "", json.dumps(RELEASED, indent=1)) + "\n")
