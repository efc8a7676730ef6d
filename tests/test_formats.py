"""Files of format 1 must open in every later release. Never regenerate the fixtures: add new ones beside them.

25d2bd0-stopped.zip and the robot's run are from that release, and the others from 5060b85.
"""

import shutil
from pathlib import Path

import pytest
import torch

import cnn_ppo
import focus_continuous
import focus_dreamer
import hunter_env
import ocarl_ppo
import ocarl_report
import rrl_ppo
import smorl_ppo
import space_pretrain
from helpers import ROOT, TINY, TINY_FOCUS, TINY_ROBOT, agent_of, checkpoint, curves, result

FIXTURES = ROOT / "tests" / "fixtures" / "format1"
FRAMES = torch.from_numpy(hunter_env.TILES[torch.arange(64).view(8, 8) % 7 % 5].swapaxes(1, 2).reshape(1, 64, 64, 3))
# The command that made the run. Its checkpoint is from step 32, its result from the end.
FLAGS = "--preset quick --device cpu --num-envs 2 --num-steps 16 --num-minibatches 2 --total-timesteps 64 --run-dir run"
FLAGS += " --eval-episodes 2 --save-every 32"


@pytest.fixture
def run():
    Path("run").mkdir()
    return lambda name: shutil.copy(FIXTURES / name, "run")


def test_the_detector_labels_as_it_did():
    agent = agent_of(ocarl_ppo, f"--detector {FIXTURES / 'detector.pt'}")
    names = [agent.names[c] for c in agent.perceive(FRAMES)[1][0, :8]]
    assert names == [*hunter_env.HUNTER_KINDS, "background", "zombie", "background"]


def test_the_checkpoints_agent_computes_what_it_did(run):
    run("checkpoint.pt")
    agent = agent_of(ocarl_ppo, "--eval-only --run-dir run")
    agent.load_state_dict(ocarl_ppo.load(Path("run/checkpoint.pt"), "checkpoint")["agent"])
    assert agent(*agent.perceive(FRAMES))[1].item() == pytest.approx(3.2491, abs=1e-3)


@pytest.mark.slow
def test_the_checkpoint_resumes(run, capsys):
    run("checkpoint.pt")
    ocarl_ppo.main(FLAGS.split())
    assert "Resuming at step 32" in capsys.readouterr().out and checkpoint()["step"] == result()["steps"] == 64


@pytest.mark.slow
@pytest.mark.parametrize(("script", "value"), [(rrl_ppo, 0.12144), (smorl_ppo, 0.26832), (cnn_ppo, -0.02581)])
def test_a_baselines_stopped_run_computes_what_it_did_and_resumes(script, value, capsys):
    shutil.unpack_archive(FIXTURES / f"{script.SCRIPT}-stopped.zip")
    agent = agent_of(script, "--eval-only --run-dir run")
    agent.load_state_dict(checkpoint()["agent"])
    assert agent(*agent.perceive(FRAMES))[1].item() == pytest.approx(value, abs=1e-4)
    script.main(FLAGS.split())
    assert "Resuming at step 32" in capsys.readouterr().out and result()["steps"] == 64
    assert [step for step, _ in curves()["losses/entropy"]] == [32, 64]


@pytest.mark.slow
def test_a_stopped_detector_run_resumes(capsys):
    shutil.unpack_archive(FIXTURES / "space_pretrain-stopped.zip")
    space_pretrain.main("--num-frames 500 --train-steps 150 --device cpu --run-dir run".split())
    assert "Resuming at step 50" in capsys.readouterr().out
    assert [step for step, _ in result()["curve"]] == [50, 100, 150]


def test_the_result_marks_its_run_as_finished(run):
    run("result.json")
    assert ocarl_ppo.train(ocarl_ppo.parse_args(FLAGS.split())) == result(FIXTURES) == result()


@pytest.mark.slow
def test_crafters_results_give_the_report_that_they_did():
    ocarl_report.main([str(FIXTURES / "crafter"), "--out", "report"])
    text = Path("report/report.md").read_text()
    assert "| OCARL | 3.32 | 2.84 | 3.68 | 3.59 | 3.98 |" in text
    assert "| Random | 1.58 | 1.41 | 1.49 | 1.37 | 1.44 |" in text


@pytest.mark.slow
def test_the_focus_checkpoint_resumes_with_its_replay(run, capsys):
    Path(run("focus-checkpoint.pt")).rename("run/checkpoint.pt")
    focus_dreamer.main(["--run-dir", "run"])
    assert "Resuming at step 8" in capsys.readouterr().out and result()["steps"] == 64


def test_the_pretrained_modules_fine_tune():
    focus_dreamer.main(f"--pretrained {FIXTURES / 'focus-pretrained.pt'} --run-dir run --eval-episodes 2".split())
    assert (result()["steps"], result()["args"]["method"]) == (32, "random")


@pytest.mark.slow
def test_a_stopped_robot_run_resumes(capsys):
    shutil.unpack_archive(FIXTURES / "focus_continuous-stopped.zip")
    focus_continuous.main(f"{TINY_ROBOT} --total-timesteps 200 --learning-starts 60 --save-every 50".split())
    assert "Resuming at step 50" in capsys.readouterr().out and result()["steps"] == 200
    assert [step for step, _ in curves()["charts/episodic_contact_rate"]] == [50, 100, 150, 200]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags", "step"),
    [
        (ocarl_ppo, f"{TINY} --env-id Hunter-Z4C4-v0 --init-from source", 32),
        (smorl_ppo, f"{TINY} --preset crafter --head-width 16 --eval-episodes 1", 32),
        (focus_dreamer, f"{TINY_FOCUS} --method dreamer", 16),
    ],
    ids=["fine-tuned", "crafter", "focus"],
)
def test_the_same_command_finds_and_resumes_a_run_of_25d2bd0(script, flags, step, capsys):
    shutil.unpack_archive(FIXTURES / "25d2bd0-stopped.zip")
    outcome = script.train(script.parse_args(flags.replace(" --run-dir run", "").split()))
    assert f"Resuming at step {step}" in capsys.readouterr().out and len(list(Path("runs").iterdir())) == 3
    assert outcome["steps"] == 64 and hunter_env.version(outcome["code"]) == "v1"
    assert (outcome["started_from"] or {}).get("env_id") == ("Hunter-Z1C1-v0" if script is ocarl_ppo else None)
