"""benchmark.sh and the scheduling behind it, with spaces in every path. `.ci/run` runs its smoke suite."""

import importlib
import json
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
import hunter_env
import ocarl_ppo
from helpers import EXPERIMENTS, ROOT, SHIPPED, copy_project, replace_in, result, saved_step, tiny, wait_until
from tools import benchmark, claims, jobs, slurm

pytestmark = pytest.mark.slow
BRIEFLY = "--steps 64 -- --num-envs 2 --num-steps 16 --num-minibatches 2 --eval-episodes 2"
ONE_RUN = "--methods cnn --tasks Z1C1 --seeds 1"


@pytest.fixture(autouse=True)
def without_gpus(monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def commands(capsys):
    """What --dry-run lists before the report."""

    def listed(words):
        capsys.readouterr()
        assert benchmark.main(EXPERIMENTS, "--out", "my runs", "--dry-run", *shlex.split(words)) == 0
        said = capsys.readouterr()
        listed.plan = said.err
        return [shlex.split(line)[1:] for line in said.out.splitlines()[:-1]]

    return listed


def settings(commands):
    """Of each training run, as its script reads them."""
    runs = []
    for path, *flags in commands:
        if re.search("ppo|dreamer|continuous", Path(path).name) and "--eval-only" not in flags:
            runs.append({"script": Path(path).stem, **vars(importlib.import_module(Path(path).stem).parse_args(flags))})
    assert len({run["run_dir"] for run in runs}) == len(runs) and not Path("my runs").exists()
    return runs


def refused(words):
    with pytest.raises((SystemExit, hunter_env.GameError)) as stop:
        benchmark.main(EXPERIMENTS, "--out", "my runs", *shlex.split(words))
    assert "\n" not in str(stop.value)
    return str(stop.value)


def command(words, root=ROOT):
    return ["bash", f"{root}/benchmark.sh", "--out", "my runs", *shlex.split(words)]


def run(words, root=ROOT):
    return subprocess.run(command(words, root), capture_output=True, text=True, timeout=300)


def test_the_default_is_the_quick_comparison_seed_by_seed(commands):
    runs = settings(commands(""))
    runs_of_seed = dict.fromkeys(range(1, 7), 16) | dict.fromkeys([7, 8, 9, 10, 13, 14], 8)
    assert [run["seed"] for run in runs] == list(Counter(runs_of_seed).elements())
    assert {run["script"] for run in runs if run["seed"] > 6} == {"ocarl_ppo", "rrl_ppo"}
    assert len({(run["script"], run["env_id"]) for run in runs}) == 16 and {run["preset"] for run in runs} == {"quick"}
    assert re.search(
        r"14 of ocarl, rrl; 1 2 3 4 5 6 of smorl, cnn\n144 to run.*\nEstimate: \d+ h \d+ min", commands.plan
    )


@pytest.mark.parametrize(
    ("words", "count", "preset", "steps"),
    [
        ("ablations", 12 * 4 + 6 * 4 + 3 * 4, "quick", ocarl_ppo.PRESETS["quick"]["total_timesteps"]),
        ("ablations --seeds 11", 4 + 4 + 4, "quick", ocarl_ppo.PRESETS["quick"]["total_timesteps"]),
        ("paper --seeds 12", 16 + 6 + 4, "paper", 5_000_000),
        ("crafter", 3 * 6, "crafter", 1_000_000),
        ("crafter --preset quick", 6, "quick", 307_200),
        ("crafter --preset paper", 36, "paper", 25_000_000),
        ("focus", 15, "quick", 128_000),
        ("robot", 12, "quick", 150_000),
        ("--methods 'rrl cnn' --tasks Z2C2,Hunter-Z1C0/Z0C1 --seeds 4,08-9,4 --steps=1e5", 12, "quick", 100_000),
        ("crafter --methods cnn --seeds 1 --tasks Crafter-v0,hunter_env:Crafter-v0", 1, "crafter", 1_000_000),
    ],
)
def test_what_each_suite_runs(words, count, preset, steps, commands):
    runs = settings(commands(words))
    assert Counter((run["preset"], run["total_timesteps"]) for run in runs) == {(preset, steps): count}


@pytest.mark.parametrize("suite", ["quick", "ablations", "impala", "crafter", "focus", "robot"])
def test_the_published_results_are_what_a_suite_would_run(suite, commands):
    assert commands(f"{suite} --out {shlex.quote(str(ROOT / 'results'))}") == []


def test_each_pretraining_is_fine_tuned_to_every_goal_and_scratch_gets_those_steps_alone(commands):
    listed = commands("robot --methods goals --seeds 1")
    sequels = [words for words in listed if "--pretrained" in words]
    runs = settings([words for words in listed if words not in sequels])
    sources = {f"{run['run_dir']}/pretrained.pt": run for run in runs if run["method"] != "scratch"}
    pairs = [(words[2], words[words.index("--goal") + 1]) for words in sequels]
    assert len(sources) == 3 and pairs == [(source, goal) for source in sources for goal in claims.GOALS]
    (steps,) = {round(run["total_timesteps"] * (1 - run["pretrain_share"])) for run in sources.values()}
    assert [(run["goal"], run["total_timesteps"]) for run in runs[3:]] == [(goal, steps) for goal in claims.GOALS]


def test_a_fine_tuning_needs_its_pretraining():
    folder = Path("my runs/robot", next((ROOT / "results/robot").glob("*__1__focus")).name)
    shutil.copytree(ROOT / "results/robot" / folder.name, folder)
    assert f"needs {folder}/pretrained.pt" in refused("robot --methods goals --seeds 1")
    folder.rename(f"{folder}__ahead")
    assert "began from a run that is gone" in refused("robot --methods goals --seeds 1")


def test_only_the_quick_explorers_are_sent_after_cows_and_only_where_there_are_any(commands):
    runs = settings(commands("focus --seeds 1 --tasks Z4C4,Z4C0") + commands("focus --seeds 1 --preset paper"))
    sent = {Path(run["run_dir"]).name: run["explore"] for run in runs if run.get("explore")}
    assert sent == {f"Hunter-Z4C4-v0__focus_dreamer__1{ending}": "cow" for ending in ("", "__detector")}


def test_other_settings_get_other_folders_under_the_names_that_they_always_had(commands):
    variants = ["", "--steps 2048", "--preset paper", "-- --gamma 0.5", "--methods 'cnn --gamma 0.6'"]
    names = [Path(settings(commands(f"{ONE_RUN} {x}"))[0]["run_dir"]).name for x in variants]
    endings = ["", "__2048-steps", "__paper", "__880555997", "__1184327694"]
    assert names == [f"Hunter-Z1C1-v0__cnn_ppo__1{ending}" for ending in endings]


def test_every_method_plays_the_task_named_on_the_same_device(commands):
    listed = commands("smoke --methods modules,space --tasks Z2C2 -- --device cpu --gamma 0.5")
    assert len(listed) == 6 and all("--device cpu" in shlex.join(x) and "Z2C2" in shlex.join(x) for x in listed)
    (random_play,) = commands("crafter --methods random --tasks Z1C1 --seeds 1")
    assert "--env-id Hunter-Z1C1-v0" in shlex.join(random_play)


def test_a_detector_goes_to_the_methods_that_take_one(commands):
    flags = f"--detector {SHIPPED / 'hunter.pt'} --trust-detector"
    listed = commands(f"--methods ocarl,rrl,random --tasks odd_games:Lamp-v1 --seeds 1 -- {flags}")
    assert ["--detector" in words for words in listed] == [True, False, False]


def test_a_slow_game_is_timed(commands):
    commands("--methods cnn --tasks odd_games:Slow-v1 --seeds 1 --steps 720000")
    assert int(re.search(r"Estimate: (\d+) h", commands.plan)[1]) >= 10  # it sleeps for that long


def test_a_home_folder_is_expanded(commands, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert commands(f"{ONE_RUN} --out=~/x")[0][-1].startswith("/home/me/x/quick/")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("slow", "slow"),
        ("quick paper", "paper"),
        ("--seed 1", "--seed"),
        ("--seeds", "expected one argument"),
        ("--seeds 3-1", "3-1"),
        ("--seeds one", "one"),
        ("--steps many", "many"),
        ("--jobs 0", "--jobs"),
        ("--methods dqn", "dqn"),
        ("--methods ''", "--methods"),
        ("--tasks Z0C0", "0 creatures"),
        ("--preset slow", "slow"),
        ("focus --preset crafter", "--preset"),
        ("robot --tasks CartPole-v1", "not a MuJoCo task"),
        ("--methods nowhere/my_ppo.py", "no script nowhere/my_ppo.py"),
        ("--methods ' --gamma 0.5'", "flags without a method"),
        ("--sbatch --time=5", "needs --slurm"),
        ("--methods ocarl,rrl -- --cat-coef 1", "rrl_ppo.py: Unrecognized options: --cat-coef"),
        ("-- --gamma 2", "--gamma: 2 is no float"),
        ("--methods ocarl --tasks odd_games:Lamp-v1 --dry-run", "no detector ships"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(words, cause):
    assert cause in refused(words) and not Path("my runs").exists()


def test_a_result_that_is_damaged_or_has_other_settings_is_not_taken_for_the_jobs():
    tiny(cnn_ppo, "--run-dir " + (folder := "runs/quick/Hunter-Z1C1-v0__cnn_ppo__1"))
    assert "--total-timesteps 64" in refused(f"{ONE_RUN} --out runs")
    Path(folder, "result.json").write_text('{"format": 1, "kind"')
    assert f"{folder}/result.json is cut short" in refused(f"{ONE_RUN} --out runs")


def test_a_script_of_ones_own_runs_again_and_again_until_it_is_edited():
    Path("my ideas").mkdir()
    shutil.copy(cnn_ppo.__file__, "my ideas/my_ppo.v2.py")
    words = "--methods 'my ideas/my_ppo.v2.py --gamma 0.5,random' --tasks odd_games:Lamp-v1 --seeds 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"))
        assert run(f"{words} {BRIEFLY}").returncode == 0
        text = Path("my runs/quick/report/report.md").read_text()
        assert all(x in text for x in ("| my_ppo.v2 (", "gamma=0.5", "| Random | 12.00", "| *random* | 12.00"))
        replace_in("my ideas/my_ppo.v2.py", "1e-8", "1e-7")
        outcome = run(f"{words} {BRIEFLY}")
    assert outcome.returncode == 2 and re.fullmatch(
        r"benchmark.sh: .*has changed.*--out.*--trust-code.*\n", outcome.stderr
    )
    assert (
        benchmark.main(EXPERIMENTS, "--out", "my runs", "--dry-run", "--trust-code", *shlex.split(f"{words} {BRIEFLY}"))
        == 0
    )
    shutil.copy(cnn_ppo.__file__, "my ideas")
    assert "would share their results" in refused("--methods 'my ideas/cnn_ppo.py'")


def test_table_2_reuses_the_comparisons_run_and_is_asked_again_of_new_weights(commands):
    words = f"ablations --methods modules --tasks Z4C4 --seeds 1 {BRIEFLY}"
    (_, *flags), *questions = commands(words)
    ocarl_ppo.main(flags)
    assert len(questions) == 4 and commands(words) == questions and "/quick/" in flags[-1]
    for module in ("none", "zombie", "cow", "hunter"):
        folder = Path(f"{flags[-1].replace('/quick/', '/ablations/')}__disable-{module}")
        folder.mkdir(parents=True)
        (folder / "result.json").write_text(
            json.dumps({"weights_id": module == "cow" or result(flags[-1])["weights_id"]})
        )
    assert commands(words) == [questions[2]]
    shutil.rmtree(flags[-1])
    assert len(commands(words)) == 5


def stand_in(name, code="pass"):
    """A job that notes its threads and GPU as its result."""
    seen = "os.environ['OMP_NUM_THREADS'] + os.environ['CUDA_VISIBLE_DEVICES']"
    note = f"import os; {code}; open('{name}/result.json', 'w').write({seen})"
    return [jobs.Step(name, [sys.executable, "-c", note], 1)]


@pytest.fixture
def own_signals(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def test_jobs_get_one_thread_and_take_turns_on_the_gpus(own_signals, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    jobs.run_here([stand_in(name) for name in "abcd"], 4, ["3", "5"], [], set())
    assert Counter(Path(name, "result.json").read_text() for name in "abcd") == {"13": 2, "15": 2}


def test_a_failure_is_named_at_the_end_and_a_whole_seed_is_reported_at_once(own_signals, capsys):
    last = stand_in("c", "import time; [time.sleep(0.1) for _ in range(300) if not os.path.exists('reported')]")
    todo = [stand_in("a"), stand_in("b", "raise SystemExit('out of luck')"), last]
    report = [sys.executable, "-c", "open('reported', 'a').write('x')"]
    jobs.run_here(todo, 1, [], report, {2})
    assert jobs.conclude(todo, report) == 1 and Path("reported").read_text() == "xx"
    said = capsys.readouterr()
    assert said.err == "FAILED: b; see b/log.txt\n  out of luck\n" and re.search(r"/3\] .* left", said.out)


def test_a_stopped_benchmark_leaves_no_process_and_resumes():
    copy_project("my code")
    words = f"--methods cnn --tasks Z4C4 --seeds 1 {BRIEFLY.replace('64', '3200')}"
    process = subprocess.Popen(command(words, Path("my code").resolve()), stderr=subprocess.PIPE, text=True)
    wait_until(lambda: any(saved_step(folder) > 0 for folder in Path().glob("my runs/quick/*")))
    process.terminate()
    assert "resumes" in process.communicate(timeout=60)[1] and process.returncode == 143
    assert str(Path.cwd()) not in subprocess.check_output(["ps", "axww", "-o", "args"], text=True)
    assert run(words, "my code").returncode == 0
    (folder,) = Path().glob("my runs/quick/Hunter*")
    assert "Resuming" in (folder / "log.txt").read_text() and result(folder)["steps"] == 3200


def test_every_task_has_a_folder_of_its_own_whatever_its_module_prints(commands, monkeypatch):
    Path("loud.py").write_text("print('Welcome to my game')\nimport odd_games\n")
    monkeypatch.syspath_prepend(".")
    tasks = ",".join(f"loud:{name}-v1" for name in ("迷路", "競走", "Ns/Toy", "Ns_Toy"))
    folders = {words[-1] for words in commands(f"--methods cnn --tasks {tasks} --seeds 1")}
    assert len(folders) == 4 and all(map(str.isascii, folders))


@pytest.fixture
def submit(monkeypatch):
    """Runs the benchmark against a stand-in for sbatch. Returns the options of each submission."""
    Path("bin").mkdir()
    Path("bin/sbatch").write_text('#!/bin/sh\nprintf "%s|" "$@" >> options\necho >> options\ncat >> scripts\necho 7\n')
    Path("bin/sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")

    def options(words):
        assert benchmark.main(EXPERIMENTS, "--out", "my runs", "--slurm", *shlex.split(words)) == 0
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
    monkeypatch.setattr(slurm, "LARGEST_ARRAY", 2)
    array, _ = submit("--methods cnn --tasks Z1C1 --seeds 1-3 --jobs 7")
    assert "--array=1-2%7" in array
    _, _, program, job_list, part = shlex.split(Path("scripts").read_text().splitlines()[1])
    ran = []
    monkeypatch.setattr(jobs, "LARGEST_ARRAY", 2)
    monkeypatch.setattr(jobs.Runner, "run_step", lambda _, step, gpu: not ran.append(step.folder[-1]))
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    assert jobs.main(job_list, part) == 0 and ran == ["1", "3"] and program == jobs.__file__
