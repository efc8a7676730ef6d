"""benchmark.sh, run from another folder with spaces in every path. `.ci/run` runs its smoke suite."""

import importlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import cnn_ppo
import focus_dreamer
from helpers import ROOT, crash, result, saved_step, tiny, wait_until

pytestmark = pytest.mark.slow

# Stands in for every script: notes its start, then fails for RRL while a file says so, or else writes a result.
STAND_IN = f"""#!/bin/sh
[ "$1" != -c ] || exec {shlex.quote(sys.executable)} "$@"
echo "$(basename "$1") $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES" >> started
case $1 in *report.py) exit ;; *rrl*) [ ! -e broken ] || {{ echo "out of luck"; exit 1; }} ;; esac
while [ "$1" != --run-dir ]; do shift; done
folder=$2
case "$*" in *--eval-env-ids*) folder="$folder/eval/$$" ;; esac
mkdir -p "$folder" && echo "$*" > "$folder/result.json" && echo "Wrote $folder/result.json"
"""


@pytest.fixture(autouse=True)
def checkout(monkeypatch, in_an_empty_folder):
    Path("my code").mkdir()
    for path in [*ROOT.glob("*.py"), ROOT / "benchmark.sh"]:
        shutil.copy(path, "my code")
    Path("stand in").write_text(STAND_IN)
    Path("stand in").chmod(0o755)
    monkeypatch.setenv("PYTHON", str(Path("stand in").resolve()))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def command(words):
    return ["bash", "my code/benchmark.sh", "--out", "my runs", *shlex.split(words)]


def benchmark(words):
    return subprocess.run(command(words), capture_output=True, text=True, timeout=300)


def listed(words):
    """The settings of each training run that --dry-run lists, as the scripts read them."""
    runs = []
    for _, path, *flags in map(shlex.split, benchmark(f"--dry-run {words}").stdout.splitlines()):
        if re.search("ppo|dreamer|continuous", Path(path).name) and "--eval-only" not in flags:
            runs.append({"script": Path(path).stem, **vars(importlib.import_module(Path(path).stem).parse_args(flags))})
    assert len({run["run_dir"] for run in runs}) == len(runs) and not Path("my runs").exists()
    return runs


def hear_ctrl_c():
    """Tests that run in the background inherit an ignored SIGINT, which bash cannot trap."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def started():
    return Path("started").read_text().splitlines()


def test_the_default_is_the_quick_comparison_seed_by_seed():
    runs = listed("")
    assert [run["seed"] for run in runs] == [seed for seed in range(1, 7) for _ in range(16)]
    assert len({(run["script"], run["env_id"]) for run in runs}) == 16 and {run["preset"] for run in runs} == {"quick"}
    assert re.search(r"96 to run.*\nEstimate: \d+ h \d+ min", benchmark("--dry-run").stderr)


def test_an_estimate_just_short_of_an_hour_is_rounded_to_the_hour():
    one_run = "--methods ocarl --tasks Z1C1 --seeds 1 --dry-run"
    assert "Estimate: 1 h 0 min" in benchmark(f"{one_run} --steps 4300000").stderr  # 3,593 seconds


@pytest.mark.parametrize(
    ("words", "count", "preset", "steps"),
    [
        ("ablations", 3 * (4 + 6 + 4), "quick", 768_000),
        ("paper", 12 * (16 + 6 + 4), "paper", 5_000_000),
        ("crafter", 3 * 6, "crafter", 1_000_000),
        ("crafter --preset quick", 6, "quick", 307_200),
        ("crafter --preset paper", 36, "paper", 25_000_000),
        ("focus", 15, "quick", importlib.import_module("focus_dreamer").PRESETS["quick"]["total_timesteps"]),
        ("robot", 12, "quick", importlib.import_module("focus_continuous").PRESETS["quick"]["total_timesteps"]),
        ("--methods 'rrl cnn' --tasks Z2C2,Hunter-Z1C0/Z0C1 --seeds 4,08-9,4 --steps=1e5", 12, "quick", 100_000),
    ],
)
def test_what_each_suite_runs(words, count, preset, steps):
    assert Counter((run["preset"], run["total_timesteps"]) for run in listed(words)) == {(preset, steps): count}


def test_only_the_quick_explorers_are_sent_after_cows_and_only_where_there_are_any():
    runs = listed("focus --seeds 1 --tasks Z4C4,Z4C0") + listed("focus --seeds 1 --preset paper --methods focus")
    sent = {Path(run["run_dir"]).name: run["explore"] for run in runs if run.get("explore")}
    assert sent == {f"Hunter-Z4C4-v0__focus_dreamer__1{ending}": "cow" for ending in ("", "__detector")}


@pytest.mark.parametrize(
    ("words", "steps", "ending"), [("", 64_000, ""), ("--steps 128000", 128_000, "__128000-steps")]
)
def test_a_focus_run_that_began_with_the_first_preset_goes_on_as_it_began(words, steps, ending, monkeypatch):
    folder = f"my runs/focus/Hunter-Z4C4-v0__focus_dreamer__1{ending}"
    with monkeypatch.context() as patch:
        patch.setitem(focus_dreamer.PRESETS, "quick", focus_dreamer.FIRST_PRESETS["quick"])
        crash(focus_dreamer, f"--preset quick --total-timesteps {steps} --run-dir run", 256, monkeypatch)
    shutil.move("run", folder)
    jobs = benchmark(f"focus --methods focus --seeds 1-2 --dry-run {words}").stdout.splitlines()[:2]
    begun, new = (focus_dreamer.parse_args(shlex.split(job)[2:]) for job in jobs)
    assert begun.run_dir == folder and focus_dreamer.earlier_run(begun)["kind"] == "checkpoint"
    assert (begun.total_timesteps, begun.explore, begun.reward_bins) == (steps, "", 0)
    assert (new.total_timesteps, new.explore, new.reward_bins) == (128_000, "cow", 21)


def test_other_settings_get_other_folders():
    variants = ["", "--steps 2048", "--preset paper", "-- --gamma 0.5", "-- --gamma 0.6"]
    runs = [run for x in variants for run in listed(f"--methods cnn --tasks Z1C1 --seeds 1 {x}")]
    assert len({run["run_dir"] for run in runs}) == 5 and runs[3]["gamma"] == 0.5


def test_a_failure_is_named_at_the_end_and_only_it_runs_again():
    Path("broken").touch()
    outcome = benchmark(words := "--tasks Z1C1 --seeds 1 --jobs 1")
    assert outcome.returncode == 1 and len(list(Path("my runs").glob("quick/*/result.json"))) == 3
    assert outcome.stderr.endswith("see my runs/quick/Hunter-Z1C1-v0__rrl_ppo__1/log.txt\n  out of luck\n")
    Path("broken").unlink()
    assert benchmark(words).returncode == benchmark(words).returncode == 0
    scripts = ["ocarl_ppo", "rrl_ppo", "smorl_ppo", "cnn_ppo", "ocarl_report", "rrl_ppo", *["ocarl_report"] * 2]
    assert [line.split(".")[0] for line in started()] == scripts


def test_jobs_get_one_thread_and_take_turns_on_the_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert benchmark("--methods cnn --seeds 1 --jobs 4").returncode == 0
    assert Counter(started()[:-1]) == {"cnn_ppo.py 1 3": 2, "cnn_ppo.py 1 5": 2}


def test_table_2_reuses_the_comparisons_run():
    benchmark("--methods ocarl --tasks Z4C4 --seeds 1")
    assert benchmark("ablations --methods modules --seeds 1").returncode == 0
    asked = {x.parent.name.split("__")[-1]: x.read_text() for x in Path("my runs").glob("ablations/*/result.json")}
    assert len(started()) == 2 + 4 and set(asked) == {"disable-none", "disable-zombie", "disable-cow"}
    assert "--disable-module cow" in asked["disable-cow"] and "--disable-module" not in asked["disable-none"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("slow", "unknown suite slow"),
        ("quick paper", "one suite"),
        ("--seed 1", "unknown option --seed"),
        ("--seeds", "needs a value"),
        ("--seeds --dry-run", "needs a value"),
        ("--seeds 3-1", "3-1"),
        ("--seeds one", "one"),
        ("--steps many", "many"),
        ("--jobs 0", "--jobs 0"),
        ("--methods dqn", "dqn"),
        ("--tasks Z0C0", "0 creatures"),
        ("--preset slow", "slow"),
        ("robot --tasks CartPole-v1", "not a MuJoCo task"),
        ("--methods nowhere/my_ppo.py", "no script nowhere/my_ppo.py"),
        ("--methods ' --gamma 0.5'", "flags without a method"),
        ("--sbatch --time=5", "needs --slurm"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(words, cause):
    outcome = benchmark(words)
    assert outcome.returncode == 2 and cause in outcome.stderr and outcome.stderr.count("\n") == 1
    assert not Path("my runs").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_benchmark_leaves_no_process_and_saves_its_runs(number, monkeypatch, request):
    monkeypatch.setenv("PYTHON", sys.executable)
    words = f"--methods cnn --tasks Z1C1 --seeds 1-3 --jobs 2 --steps 1e8 --out '{Path('my runs').resolve()}'"
    process = subprocess.Popen(
        command(words), start_new_session=True, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c
    )
    request.addfinalizer(process.terminate)
    logs = Path("my runs/quick")
    wait_until(lambda: sum("steps/s" in log.read_text() for log in logs.glob("*/log.txt")) == 2)
    os.killpg(process.pid, number)  # as a terminal does
    assert "resumes" in process.communicate(timeout=60)[1] and process.returncode == 128 + number
    assert str(Path.cwd()) not in subprocess.check_output(["ps", "axww", "-o", "args"], text=True)
    assert [saved_step(folder) > 0 for folder in logs.iterdir()] == [True, True]


def test_an_interrupted_run_resumes_and_is_reported(monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    words = "--methods cnn --tasks Z4C4 --seeds 1 --steps 8192 -- --eval-episodes 2"
    process = subprocess.Popen(command(words))
    wait_until(lambda: any("steps/s" in log.read_text() for log in Path().glob("my runs/quick/*/log.txt")))
    process.terminate()
    assert process.wait(60) == 143 and benchmark(words).returncode == 0
    (folder,) = Path().glob("my runs/quick/Hunter*")
    assert "Resuming" in (folder / "log.txt").read_text() and result(folder)["steps"] == 8192
    assert "| PPO |" in Path("my runs/quick/report/report.md").read_text()


def test_it_uses_nothing_that_bash_3_2_lacks():
    code = re.sub(r"(?m)(^| )#.*", "", (ROOT / "benchmark.sh").read_text())
    newer = r"(declare|local) -[Agn]|mapfile|readarray|wait -[nfp]|coproc|\|&|&>>|;;?&|\$\{\w+(,|\^|@[QEU])|\[-\d\]"
    assert re.findall(newer + r"|BASHPID|EPOCH|globstar|lastpipe|\[ -v |set -\w*u", code) == []


def test_a_result_with_other_settings_is_not_taken_for_the_jobs():
    tiny(cnn_ppo)
    shutil.copytree("run", "my runs/quick/Hunter-Z1C1-v0__cnn_ppo__1")
    outcome = benchmark("--methods cnn --tasks Z1C1 --seeds 1")
    assert outcome.returncode == 2 and "--total-timesteps 64 (not 768000)" in outcome.stderr
    assert not Path("started").exists()


def test_a_suite_with_another_preset_leaves_the_suites_own_runs_to_do():
    words = "paper --methods cnn --tasks Z1C1 --seeds 1"
    assert benchmark(f"{words} --preset quick").returncode == 0
    assert "1 to run and 0 finished" in benchmark(f"{words} --dry-run").stderr


def test_a_method_can_be_a_script_and_can_carry_flags():
    Path("my ideas").mkdir()
    shutil.copy(cnn_ppo.__file__, "my ideas/my_ppo.py")
    methods = "cnn,cnn --gamma 0.5,my ideas/my_ppo.py --gamma 0.5 --no-norm-adv"
    assert benchmark(f"--methods '{methods}' --tasks Z1C1 --seeds 1 --jobs 1").returncode == 0
    assert [line.split()[0] for line in started()] == ["cnn_ppo.py", "cnn_ppo.py", "my_ppo.py", "ocarl_report.py"]
    endings = [re.sub(r".*_ppo__[_\d]+", "", x.read_text()).strip() for x in Path().glob("my runs/*/*/result.json")]
    assert sorted(endings) == ["", "--gamma 0.5", "--gamma 0.5 --no-norm-adv"]
    shutil.copy(cnn_ppo.__file__, "my ideas")
    assert "would share their results" in benchmark("--methods 'my ideas/cnn_ppo.py'").stderr


def test_every_task_has_a_folder_of_its_own_in_any_locale_whatever_its_module_prints(monkeypatch):
    Path("loud.py").write_text("print('Welcome to my game')\nimport odd_games\n")
    monkeypatch.setenv("PYTHONPATH", f".{os.pathsep}{ROOT / 'tests'}")
    tasks = ",".join(f"loud:{name}-v1" for name in ("迷路", "競走", "Ns/Toy", "Ns_Toy"))
    for locale in ("C", "C.UTF-8"):
        monkeypatch.setenv("LC_ALL", locale)
        assert benchmark(f"--methods cnn --tasks {tasks} --seeds 1").returncode == 0
    assert len(list(Path("my runs/quick").iterdir())) == 4 == len(started()) - 2


@pytest.fixture
def submit(monkeypatch):
    """Runs the benchmark against a stand-in for sbatch. Returns the options of each submission."""
    Path("bin").mkdir()
    Path("bin/sbatch").write_text('#!/bin/sh\nprintf "%s|" "$@" >> options\necho >> options\ncat >> scripts\necho 7\n')
    Path("bin/sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")

    def options(words):
        assert benchmark(f"--slurm {words}").returncode == 0
        return [line.split("|") for line in Path("options").read_text().splitlines()]

    return options


@pytest.mark.parametrize("account", ["--sbatch -A proj", "--sbatch '-A proj'"])
def test_slurm_is_asked_for_what_a_job_needs_and_the_report_for_no_gpu(submit, account):
    words = "paper --methods ocarl --tasks Z1C1 --seeds 1 --sbatch --partition=gpu --sbatch --gres=gpu:1"
    array, report = submit(f"{words} {account} --sbatch --time=9")
    ours, theirs = (int(x.removeprefix("--time=")) for x in array if x.startswith("--time="))
    assert 13 * 60 < ours < 24 * 60 and theirs == 9  # the later one counts
    assert {"--mem=4G", "--cpus-per-task=1", "--gres=gpu:1", "--partition=gpu"} <= set(array)
    assert "|-A|proj|" in "|".join(report) and "gpu" not in "".join(report)


def test_an_array_stays_within_slurms_limit_and_still_runs_every_job(submit, monkeypatch):
    shutil.copy(cnn_ppo.__file__, "my_ppo.py")
    array, _ = submit("--methods my_ppo.py --tasks Z1C1,Z4C4 --seeds 1-501")
    assert "--array=1-1000" in array
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    subprocess.run(["bash", "-c", Path("scripts").read_text().splitlines()[1]], check=True)
    ran = sorted(path.parent.name for path in Path().glob("my runs/quick/*/result.json"))
    assert ran == ["Hunter-Z4C4-v0__my_ppo__1", "Hunter-Z4C4-v0__my_ppo__501"]
