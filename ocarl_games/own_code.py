"""For games that others wrote: errors explained, random generators of their own, and a version of their code."""

import ast
import contextlib
import importlib.util
import random
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import hunter_env
from hunter_env import GameError


def one_line(error: BaseException | str) -> str:
    return " ".join(str(error).split()) or type(error).__name__


@contextlib.contextmanager
def games_own_errors(env_id: str) -> Iterator[None]:
    """Names the old Gym API. A game's OSError keeps its traceback, where the scripts would give it one line."""
    try:
        yield
    except Exception as error:
        if re.search(r"\(expected 5, got 4\)|reset\(\) got an unexpected keyword argument", str(error)):
            raise old_api(env_id) from error
        if isinstance(error, OSError):
            raise RuntimeError(f"{env_id} has failed") from error
        raise


def old_api(env_id: str) -> GameError:
    return GameError(
        f"{env_id} follows the old Gym API: reset(seed, options) must return (observation, info), "
        "and step (observation, reward, terminated, truncated, info)"
    )


def layers(env: gym.Env) -> list[Any]:
    """Its wrappers, outermost first, and then the game itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


class Dice:
    """Within `with`, `np.random` and `random` are one env's own, so that its seed decides them and no other env."""

    def __init__(self, seed: int) -> None:
        self.numpy: Any = np.random.MT19937(seed)
        self.python = random.Random(seed).getstate()

    def swap(self, *_: Any) -> None:
        theirs = np.random.get_bit_generator(), random.getstate()
        np.random.set_bit_generator(self.numpy)
        random.setstate(self.python)
        self.numpy, self.python = theirs

    __enter__ = __exit__ = swap


def imported_by(name: str, file: Path) -> Iterator[str]:
    """The modules that a module's import statements may name."""
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def source_files(env_id: str, env: gym.Env) -> dict[str, Path]:
    """The id's module and those of the env's classes, with all that they import from the user's own folders."""
    installed = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
    classes = [kind for layer in layers(env) for kind in type(layer).__mro__]
    named = [env_id.rpartition(":")[0], *(kind.__module__ for kind in classes)]
    named = [name for name in named if not re.match(r"(gymnasium(?!\.envs)|typing|abc|ocarl_games)\b", name)]
    files: dict[str, Path] = {}
    waiting = list(named)
    while waiting:
        name = waiting.pop()
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "").resolve()
        is_own = not any(map(file.is_relative_to, installed)) and "site-packages" not in file.parts
        if name not in files and file.suffix == ".py" and file.is_file() and (is_own or name in named):
            files[name] = file
            waiting += imported_by(name, file) if is_own else []
    return files


def version(env_id: str, env: gym.Env, ours: str) -> str:
    """A hash of the game's source files, of the limit that it is registered with, and of our code that plays it."""
    files = source_files(env_id, env)
    limit = env.spec and env.spec.max_episode_steps
    return hunter_env.fingerprint([hunter_env.version(ours), hunter_env.code_id(*map(files.pop, sorted(files))), limit])
