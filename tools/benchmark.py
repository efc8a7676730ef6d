"""Runs a suite of benchmark.sh's experiments, here or on Slurm, and then the report.

The same command again skips finished runs and resumes the others. $PYTHON chooses the interpreter.
"""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import chain
from pathlib import Path
from typing import NoReturn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
try:
    import hunter_env
    from tools import jobs, plan, slurm
    from tools.plan import Method
except ImportError as error:
    sys.exit(f"{sys.executable}: {error}. Install requirements.txt, or set PYTHON")

Suite = tuple[argparse.Namespace, list[Method]]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SystemExit(f"{message} (see --help; flags for the scripts go after --)")


def read_count(text: str) -> int:
    if not (float(text).is_integer() and 0 < float(text) < 2**31):
        raise ValueError
    return int(float(text))


def read_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.replace(",", " ").split() or [""]:
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not found or not 0 <= int(found[2] or found[1]) - int(found[1]) < 1000:
            raise argparse.ArgumentTypeError(f"{part} is no number, or rising range of under 1,000, such as 1-12")
        seeds += range(int(found[1]), int(found[2] or found[1]) + 1)
    return list(dict.fromkeys(seeds))


def read_tasks(text: str) -> list[str]:
    tasks = [hunter_env.canonical_id(re.sub(r"^(?=Z\d)", "Hunter-", x)) for x in text.replace(",", " ").split()]
    tasks = list(dict.fromkeys(tasks))
    if len({hunter_env.distinct_name(task).lower() for task in tasks}) < len(tasks) or not tasks:
        raise SystemExit(f"--tasks {text} must name tasks that do not share a folder: give each an --out of its own")
    return tasks


def make_parser(suites: list[Suite]) -> Parser:
    lines = [f"  {x.suite:10} --preset {x.preset:8} {', '.join(dict.fromkeys(m.name for m in y))}" for x, y in suites]
    epilog = "suites, and the methods that each knows:\n" + "\n".join(lines)
    usage = "bash benchmark.sh [SUITE] [OPTIONS] [-- FLAGS FOR EVERY SCRIPT]"
    parser = Parser(
        None, usage, __doc__, epilog, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("suite", nargs="?", default="quick", metavar="SUITE")
    add(
        "--methods",
        help='names or paths of your scripts, with commas; each may carry flags: "rrl,my_ppo.py --gamma 0.9"',
    )
    add("--tasks", help="such as Z1C1,Z4C0-Z0C4, or whole env ids")
    add("--seeds", type=read_seeds, help="for every method, such as 1,2,3 or 1-12")
    add("--steps", type=read_count, help="steps of training, such as 1e6")
    add("--preset", choices=("quick", "impala", "paper", "crafter"), help="in place of the suite's")
    add("--jobs", type=read_count, help="runs at a time; by default one a core, and at most four a GPU")
    add("--out", type=os.path.expanduser, default="runs/benchmark", help="where each suite gets its folder")
    add("--trust-code", action="store_true", help="keep and average runs whose script or game has changed since")
    add("--dry-run", action="store_true", help="list the commands and run nothing")
    add("--slurm", action="store_true", help="submit a job array, and the report as a job that waits for it")
    add("--sbatch", action="append", default=[], help="one option for the array, such as --sbatch --gres=gpu:1")
    return parser


def split_at_dashes(words: list[str]) -> tuple[list[str], list[str]]:
    at = [*words, "--"].index("--")
    return words[:at], words[at + 1 :]


def read_list(text: str) -> list[Suite]:
    """benchmark.sh says what its lines mean."""
    parser = Parser()
    for name in ("suite", "preset", "--methods", "--shares"):
        parser.add_argument(name)
    parser.add_argument("seeds", type=read_seeds)
    parser.add_argument("tasks", type=read_tasks)
    parser.add_argument("--steps", type=read_count)
    suites: list[Suite] = []
    for keyword, *words in map(str.split, text.splitlines()):
        if keyword == "suite":
            words, flags = split_at_dashes(words)
            suites.append((parser.parse_args(words, argparse.Namespace(suite_flags=flags, own_seeds={})), []))
            continue
        if keyword == "seeds":
            suites[-1][0].own_seeds |= dict.fromkeys(words[1:], read_seeds(words[0]))
            continue
        name, tasks, script, *flags = words
        name, _, variant = name.partition("/")
        only = None if tasks == "all" else read_tasks(tasks)
        suites[-1][1].append(Method(name, variant, only, script, flags, keyword))
    return suites


def read_options(suites: list[Suite], words: list[str]) -> Suite:
    words, extra = split_at_dashes(words)
    joined: list[str] = []
    for word in words:  # argparse takes no value that starts with a dash, and sbatch's own may be two words
        if joined[-1:] == ["--sbatch"]:
            joined[-1] = f"--sbatch={word}"
        elif joined and re.fullmatch(r"--sbatch=(-[AcCGpqt]|--(account|partition|qos|time|mem|gres|gpus))", joined[-1]):
            joined.append(f"--sbatch={word}")
        else:
            joined.append(word)
    given = make_parser(suites).parse_args(joined)
    given.sbatch = [word for x in given.sbatch for word in (x.split(None, 1) if re.match(r"-[-\w]+ ", x) else [x])]
    if given.sbatch and not given.slurm:
        raise SystemExit("--sbatch needs --slurm")
    if given.slurm and not given.dry_run and not shutil.which("sbatch"):
        raise SystemExit("--slurm needs sbatch, which is not on the PATH")

    namesakes = [suite for suite in suites if suite[0].suite == given.suite]
    if not namesakes:
        raise SystemExit(
            f"unknown suite {given.suite}: choose from {', '.join(dict.fromkeys(x.suite for x, _ in suites))}"
        )
    options, methods = next((suite for suite in namesakes if suite[0].preset == given.preset), namesakes[0])
    options.usual_steps, options.has_own_tasks = options.steps, given.tasks is not None
    if given.seeds:
        options.own_seeds = {}
    given.tasks = None if given.tasks is None else read_tasks(given.tasks)
    vars(options).update({name: x for name, x in vars(given).items() if x is not None or name not in options})
    options.trust_code |= "--trust-code" in extra
    options.extra = [word for word in extra if word != "--trust-code"]
    return options, methods


def choose_methods(options: argparse.Namespace, known: list[Method]) -> list[Method]:
    """Between commas stand methods, and then flags for the last of them."""
    chosen: list[Method] = []
    for item in options.methods.split(",") if options.methods is not None else dict.fromkeys(x.name for x in known):
        names, dashes, flags = f" {item}".partition(" --")
        words = [names.strip()] if Path(names.strip()).expanduser().is_file() else names.split()
        if flags and not words:
            raise SystemExit(f"--methods has flags without a method: --{flags}")
        for place, name in enumerate(words, 1):
            own_flags = tuple((dashes + flags).split()) if place == len(words) else ()
            found = [x for x in known if x.name == name]
            if name.endswith(".py"):
                found = [Method(name, "", None, str(Path(name).expanduser().absolute()), [])]
                if not Path(found[0].script).is_file():
                    raise SystemExit(f"there is no script {name}")
            if not found:
                choices = ", ".join(dict.fromkeys(x.name for x in known))
                raise SystemExit(
                    f"the {options.suite} suite has no method {name}: choose from {choices}, or a script.py"
                )
            chosen += [method._replace(own_flags=own_flags) for method in found]
    if not chosen:
        raise SystemExit("--methods needs a value")
    paths = {(jobs.ROOT / x.script).resolve() for x in chosen if x.kind == "method"} | set(jobs.ROOT.glob("*.py"))
    if len({path.stem for path in paths}) < len(paths):
        raise SystemExit("two scripts have one name, and would share their results: rename yours")
    return chosen


def describe_seeds(seeds_of: dict[str, list[int]]) -> str:
    groups: dict[str, list[str]] = {}
    for name, seeds in seeds_of.items():
        groups.setdefault(" ".join(map(str, seeds)), []).append(name)
    return "; ".join(f"{seeds} of {', '.join(names)}" if len(groups) > 1 else seeds for seeds, names in groups.items())


def find_gpus() -> list[str]:
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    if visible is None and shutil.which("nvidia-smi"):
        listed = subprocess.run(["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], capture_output=True)
        visible = ",".join(re.findall(r"(?m)^\d+$", listed.stdout.decode()))
    return [gpu for gpu in (visible or "").split(",") if gpu not in ("", "-1")]


def main(experiments: str, *words: str) -> int:
    options, known = read_options(read_list(experiments), list(words))
    gpus = [] if options.slurm else find_gpus()
    options.machine_flags = ["--trust-code"] * options.trust_code + ["--device", "cpu"] * (
        not gpus and not options.slurm
    )
    chosen, planner = choose_methods(options, known), plan.Planner(options, known)
    todo: list[jobs.Job] = []
    seeds_of = {method.name: options.own_seeds.get(method.name, options.seeds) for method in chosen}
    seed_ends = set()
    with contextlib.redirect_stdout(sys.stderr):  # a game may print
        for seed in dict.fromkeys(chain(*seeds_of.values())):  # so that an early stop leaves a whole comparison
            todo += planner.jobs([method for method in chosen if seed in seeds_of[method.name]], seed)
            seed_ends.add(len(todo))

    home = Path(options.out, options.suite)
    sources = [home, *([Path(options.out, options.shares)] if options.shares else [])]
    report = [sys.executable, str(jobs.ROOT / "ocarl_report.py"), *map(str, sources)]
    report += ["--trust-code"] * options.trust_code + ["--out", str(home / "report")]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    slots = options.jobs or (len(todo) or 1 if options.slurm else min(cores, 4 * len(gpus) or cores))
    seconds = [sum(step.seconds for step in job) for job in todo]
    hours, minutes = divmod(int(max([sum(seconds) / slots, *seconds]) + 59) // 60, 60)
    lines = [
        f"Suite {options.suite}, {options.preset} preset, into {home}",
        f"  methods: {options.methods or ','.join(dict.fromkeys(x.name for x in chosen))}",
        f"  tasks:   {' '.join(options.tasks)}",
        f"  seeds:   {describe_seeds(seeds_of)}",
        f"{len(todo)} to run and {planner.finished} finished; {slots} at a time.",
        f"Estimate: {hours} h {minutes} min on typical CPU cores. As the runs go on, the time left is measured here.",
    ]
    print("\n".join(lines), file=sys.stderr)
    if options.dry_run:
        print("\n".join(map(shlex.join, [*(step.command for job in todo for step in job), report])))
        return 0

    for folder in sources:
        folder.mkdir(parents=True, exist_ok=True)
    for answer in planner.stale:  # it played weights that are gone
        answer.replace(answer.with_name("stale-result.json"))
    if options.slurm and todo:
        memory = "16G" if options.preset == "paper" and options.suite in ("focus", "robot") else "4G"
        slurm.submit(todo, report, home / "slurm", options.jobs, memory, options.sbatch)
        return 0
    jobs.run_here(todo, slots, gpus, report, seed_ends - {0, len(todo)})
    return jobs.conclude(todo, report)


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except (SystemExit, hunter_env.GameError, OSError) as refusal:
        if isinstance(refusal, SystemExit) and not isinstance(refusal.code, str):
            raise
        advice = re.sub(r"(?<=with )--exp-name or --run-dir|(?<=another )--run-dir", "--out", str(refusal))
        print(f"benchmark.sh: {advice}", file=sys.stderr)
        sys.exit(2)
