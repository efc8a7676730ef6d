"""From benchmark.sh's list and the user's choices to jobs. Each script is the judge of its own flags and folders."""

import argparse
import contextlib
import functools
import importlib.util
import io
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hunter_env
from tools.jobs import ROOT, Job, Step

# Steps a second on one core, roughly, for a first estimate and Slurm's time limit. The first match counts.
SPEEDS = {"random_play": 3000, "paper focus": 1, "focus_continuous": 70, "focus": 120, "paper smorl": 700}
SPEEDS |= {"paper": 105, "impala (ocarl|rrl|cnn)": 200, "Crafter": 700, "smorl": 4000, "": 1200}
SEQUEL_SHARE = 0.25  # of the time of the run that it follows
ONLY_WHERE_KNOWN = ("detector", "trust-detector", "device", "trust-code")  # other flags must suit every script


class Method(NamedTuple):
    """A line of benchmark.sh's list, or a script of the user's."""

    name: str
    variant: str  # the end of its folders' names
    tasks: list[str] | None  # None for all
    script: str  # or, for a question or a sequel, the method that it follows
    flags: list[str]
    kind: str = "method"  # or question, or sequel
    own_flags: tuple[str, ...] = ()  # the user's


@functools.cache
def load_script(path: Path) -> Any:
    """By its path, since a file's name need not be a module's."""
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"script_{hunter_env.fingerprint(str(path))}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def parse(script: Any, flags: list[str]) -> Any:
    """A script's Args. What tyro would draw in a box becomes one line."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            return script.parse_args(flags)
    except SystemExit as refusal:
        if isinstance(refusal.code, str):
            raise
        lines = re.findall(r"(?m)^[│|](.*)[│|]$", re.sub(r"\x1b\[[\d;]*m", "", said.getvalue()))
        complaint = " ".join(re.split("[─]{3}", " ".join(lines) or said.getvalue())[0].split())
        raise SystemExit(f"{Path(script.__file__).name}: {complaint}") from None


def suited(script: Any, flags: list[str], optional: tuple[str, ...] | None) -> list[str]:
    """The flags, with their values, but for `optional` ones that the script lacks. With None, all are optional."""
    kept, is_kept = [], True
    for word in flags:
        if found := re.match(r"--(no-)?([\w-]+)", word):
            name = found[2].replace("_", "-")
            is_known = name.replace("-", "_") in script.Args.__dataclass_fields__
            is_kept = is_known or (optional is not None and name not in optional)
        kept += [word] * is_kept
    return kept


def named(flags: list[str], *names: str) -> list[str]:
    """Only these flags, with their values."""
    starts = [i for i, word in enumerate(flags) if word.startswith("--")]
    groups = [flags[a:b] for a, b in zip(starts, [*starts[1:], len(flags)], strict=False)]
    return [word for group in groups if group[0].split("=")[0] in names for word in group]


@functools.cache
def checksum(*words: str) -> str:
    """Part of a folder's name for these flags. A begun benchmark is found again only if this stays as it is."""
    script = 'line=$(printf "%q " "$@"); printf %s "${line% }" | cksum'
    return "__" + subprocess.check_output(["bash", "-c", script, "-", *words], text=True).split()[0] if words else ""


@functools.cache
def seconds_a_step(task: str) -> float:
    """Of a game that is not ours, timed in random play. SPEEDS include ours."""
    if hunter_env.game_of(task) in ("Hunter", "Crafter"):
        return 0.0
    policy = hunter_env.random_policy(hunter_env.count_actions(task))
    with contextlib.closing(hunter_env.make_envs(task, 1)) as envs:
        frames, steps, began = envs.reset(seed=0)[0], 0, time.monotonic()
        while time.monotonic() < began + 0.5:
            frames, steps = envs.step(policy(frames))[0], steps + 1
        return (time.monotonic() - began) / steps


def read_result(folder: str) -> dict[str, Any]:
    path = Path(folder, "result.json")
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (TypeError, ValueError):
        raise SystemExit(f"{path} is cut short or damaged: delete it, and it is made again") from None


class Planner:
    """`options` are the suite's, under the user's."""

    def __init__(self, options: argparse.Namespace, methods: list[Method]) -> None:
        self.options, self.methods = options, methods
        self.checked: set[tuple[Any, ...]] = set()
        self.finished = 0
        self.robot_seconds: dict[str, float] = {}  # for a step of each task
        self.stale: list[Path] = []  # answers about weights that are gone

    def jobs(self, chosen: list[Method], seed: int) -> Iterator[Job]:
        """What is left to do for one seed. A question or a sequel brings the run that it follows."""
        options = self.options
        chains: dict[str, list[tuple[Method, str]]] = {}
        for method in chosen:
            for task in options.tasks if options.has_own_tasks or not method.tasks else method.tasks:
                run = method
                if method.kind != "method":
                    run = next(x for x in self.methods if x.name == method.script)._replace(own_flags=method.own_flags)
                chain = chains.setdefault(self.folder(run, task, seed), [(run, task)])
                chain += [(method, task)] * (run is not method)
        for folder, ((run, task), *later) in chains.items():
            training = self.training(run, task, seed, folder)
            job = [] if read_result(folder) else [training]
            planners = {"question": self.question, "sequel": self.sequel}
            job += filter(None, (planners[method.kind](method, training) for method, _ in later))
            self.finished += not job
            if job:
                yield job

    def folder(self, method: Method, task: str, seed: int) -> str:
        """Runs with other settings get other folders, so that they never collide with the suite's own."""
        options, script = self.options, load_script(ROOT / method.script)
        home = options.shares if options.shares and not method.variant else options.suite
        name = f"{hunter_env.distinct_name(task)}__{Path(method.script).stem}__{seed}"
        name += (method.variant and f"__{method.variant}") + checksum(*method.own_flags)
        if options.preset != ("paper" if options.suite == "paper" else "quick"):
            name += f"__{options.preset}"
        if options.steps != options.usual_steps:
            name += f"__{options.steps}-steps"
        return str(Path(options.out, home, name + checksum(*self.extra(script))))

    def extra(self, script: Any) -> list[str]:
        """The flags after -- that go to a script. Only the agents take all."""
        is_agent = "preset" in script.Args.__dataclass_fields__
        flags = self.options.extra if is_agent else named(self.options.extra, "--device")
        return suited(script, flags, ONLY_WHERE_KNOWN)

    def training(self, method: Method, task: str, seed: int, folder: str) -> Step:
        options, path = self.options, ROOT / method.script
        script = load_script(path)
        steps = ["--total-timesteps", str(options.steps)] if options.steps else []
        common = ["--env-id", task, "--preset", options.preset, "--seed", str(seed), *steps, *options.suite_flags]
        flags = [*suited(script, common + options.machine_flags, None), *method.flags]
        if "cow" in flags and not (hunter_env.is_hunter(task) and re.search("C[1-9]", task)):
            flags = flags[: flags.index("--explore")]  # there is no cow to seek
        flags += [*self.extra(script), *method.own_flags, "--run-dir", folder]

        args = parse(script, flags)
        if Path(folder).exists() or (path, task, method.variant, method.own_flags) not in self.checked:
            self.checked.add((path, task, method.variant, method.own_flags))
            self.check(script, args, flags)
        kind = f"{options.preset} {path.stem} {task}"
        speed = next(speed for pattern, speed in SPEEDS.items() if re.search(pattern, kind))
        step_seconds = 1 / speed + (self.robot_seconds[task] if "camera" in vars(args) else seconds_a_step(task))
        launch = [sys.executable]
        if path.parent not in (ROOT, ROOT / "tools"):  # it must find hunter_env.py
            launch = [
                "env",
                f"PYTHONPATH={os.pathsep.join(filter(None, [str(ROOT), os.getenv('PYTHONPATH')]))}",
                *launch,
            ]
        return Step(folder, [*launch, str(path), *flags], 10 + getattr(args, "total_timesteps", 0) * step_seconds)

    def check(self, script: Any, args: Any, flags: list[str]) -> None:
        """Raises what the job would raise before it trains. A folder must also hold no flags beyond the job's."""
        result = read_result(args.run_dir)
        if "camera" in vars(args):  # a script for robots
            with contextlib.closing(hunter_env.make_robot(args)) as robot:
                script.prepare(args, robot)
                began = time.monotonic()
                episode, _ = robot.play(lambda *_: np.zeros(robot.shapes[0], np.float32), 0, most_steps=10)
                self.robot_seconds[args.env_id] = (time.monotonic() - began) / len(episode["frame"])
        else:
            script.prepare(args)
        if result.get("args", {}).get("preset_values") is not None:
            asked = parse(script, [*flags, "--run-dir", os.devnull])
            usual = result.get("defaults", {}) | result["args"]["preset_values"]
            for name, stored in script.changes(args, asked).items():
                if name in result["args"] and stored != usual.get(name):
                    raise SystemExit(
                        f"{args.run_dir} holds a run with {script.flag(name)} {stored}: choose another --out"
                    )

    def question(self, method: Method, run: Step) -> Step | None:
        """None if it is answered, for the weights that the run has now."""
        folder = Path(self.options.out, self.options.suite, f"{Path(run.folder).name}__{method.variant}")
        trained, answer = read_result(run.folder), read_result(str(folder))
        if trained and answer and trained.get("weights_id") in (None, answer.get("weights_id")):
            return None
        if trained and not Path(run.folder, "checkpoint.pt").exists():
            raise SystemExit(f"{folder.name} needs the checkpoint of {run.folder}: delete that run, to train it again")
        if answer:
            self.stale.append(folder / "result.json")
        program = run.command[: run.command.index("--env-id")]
        machine = named(run.command, "--device", "--trust-code")
        return Step(str(folder), [*program, "--eval-only", "--run-dir", run.folder, *machine, *method.flags], 5)

    def sequel(self, method: Method, run: Step) -> Step | None:
        """None if it is finished."""
        folder, source = f"{run.folder}__{method.variant}", Path(run.folder, "pretrained.pt")
        trained = read_result(run.folder)
        if Path(folder).exists() and not trained:
            raise SystemExit(f"{folder} began from a run that is gone: delete it too")
        if read_result(folder):
            return None
        if trained and not source.exists():
            raise SystemExit(f"{Path(folder).name} needs {source}: delete that run, to train it again")
        program = run.command[: run.command.index("--env-id")]
        flags = [*named(run.command, "--device", "--trust-code"), *method.flags, "--run-dir", folder]
        return Step(folder, [*program, "--pretrained", str(source), *flags], SEQUEL_SHARE * run.seconds)
