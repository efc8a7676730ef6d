"""Using an agent once it is trained: from Python, as shipped, and as the start of another run."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cnn_ppo
import hunter_env
import ocarl_ppo
import rrl_ppo
from helpers import ROOT, SHIPPED, TINY, checkpoint, crash, every_ppo_script, refusal, result, same, tiny

FRAMES = hunter_env.make_envs("Hunter-Z4C4-v0", 40).reset(seed=0)[0]
AGENT = SHIPPED / "ocarl_ppo-agent.pt"


@pytest.mark.slow
@every_ppo_script
def test_an_agent_loads_from_a_folder_or_a_file_and_acts_on_a_frame_or_a_batch(script):
    trained = tiny(script, "--greedy")
    Path("run").rename("moved")
    before = torch.get_rng_state()
    agent, twin = script.load_agent("moved"), script.load_agent(Path("moved/checkpoint.pt"))
    assert torch.equal(torch.get_rng_state(), before)
    assert same(dict(agent.state_dict()), dict(checkpoint("moved")["agent"]))

    likeliest = agent(*script.perceive(agent, FRAMES))[0].argmax(1).tolist()
    assert twin.act(FRAMES, greedy=True).tolist() == likeliest != agent.act(FRAMES).tolist()
    assert agent.act(FRAMES[::-1], greedy=True).tolist() == likeliest[::-1]
    one = agent.act(FRAMES[0], greedy=True)
    assert type(one) is int and one == likeliest[0]
    score = hunter_env.evaluate(lambda frames: agent.act(frames, greedy=True), "Hunter-Z4C4-v0", 2, seed=1)
    assert score == trained["eval"]["Hunter-Z4C4-v0"]


@pytest.mark.parametrize("frames", [FRAMES / 255, FRAMES[0, :32], FRAMES.transpose(0, 3, 1, 2), FRAMES[:0], [FRAMES]])
def test_anything_but_frames_is_refused(frames):
    with pytest.raises(ValueError, match="uint8 frames of shape"):
        ocarl_ppo.load_agent(AGENT).act(frames)


@pytest.mark.slow
@pytest.mark.parametrize("script", [ocarl_ppo, rrl_ppo])
def test_the_view_works_while_gradients_are_on(script):
    tiny(script)
    attention = script.load_agent("run").view(FRAMES[:2])["attention"]
    assert attention.shape == (2, 4, 64, 64) and attention.sum(3) == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
def test_the_shipped_agent_is_seed_1_of_the_published_runs():
    published = result(ROOT / "results/quick/Hunter-Z1C1-v0__ocarl_ppo__1")
    outcome = ocarl_ppo.train(ocarl_ppo.parse_args("--pretrained --eval-env-ids Hunter-Z4C4 --device cpu".split()))
    assert ocarl_ppo.changes(*map(ocarl_ppo.stored_args, (outcome, published))) == {}
    assert (outcome["steps"], outcome["steps_per_second"]) == (published["steps"], published["steps_per_second"])
    ours, theirs = (x["eval"]["Hunter-Z4C4-v0"] for x in (outcome, published))
    assert ours["return_mean"] == pytest.approx(theirs["return_mean"], abs=4 * theirs["return_se"])  # CPUs round apart


@pytest.mark.slow
def test_the_shipped_agent_is_filmed_on_any_hunter_task():
    ocarl_ppo.main("--pretrained --capture-video --eval-env-ids Hunter-Z2C7 --eval-episodes 2".split())
    assert {x.name for x in Path("runs/pretrained").rglob("*.gif")} == {"Hunter-Z2C7-v0.gif", "Hunter-Z2C7-v0-view.gif"}


def test_the_shipped_agent_cannot_be_given_other_settings_or_scripts():
    assert "--env-id Hunter-Z1C1-v0" in refusal(ocarl_ppo, "--pretrained --env-id Hunter-Z4C4-v0")
    assert "17 actions" in refusal(ocarl_ppo, "--pretrained --eval-env-ids Crafter-v0")
    assert "rrl_ppo-agent.pt" in refusal(rrl_ppo, "--pretrained")
    assert list(Path().iterdir()) == []


@pytest.mark.slow
@every_ppo_script
def test_fine_tuning_starts_from_the_weights_alone_and_is_recorded(script):
    scratch = tiny(script, "--run-dir first")
    tuned = tiny(script, "--init-from first --env-id Hunter-Z4C4-v0 --seed 2 --learning-rate 1e-12")
    before, after = ({name: x for name, x in checkpoint(y)["agent"].items() if "." in name} for y in ("first", "run"))
    torch.testing.assert_close(after, before)
    assert [checkpoint(x)["optimizer"]["param_groups"][0]["step"] for x in ("first", "run")] == [4, 4]
    assert (tuned["started_from"]["env_id"], tuned["started_from"]["steps"]) == ("Hunter-Z1C1-v0", 64)
    assert scratch["started_from"] is None and tuned["steps"] == 64


@pytest.mark.slow
def test_fine_tuning_resumes_exactly_after_its_source_has_gone(monkeypatch):
    shutil.copy(AGENT, "source.pt")
    flags = "--init-from source.pt --save-every 32"
    tiny(ocarl_ppo, f"{flags} --run-dir whole")
    crash(ocarl_ppo, f"{TINY} {flags}", 32, monkeypatch)
    Path("source.pt").unlink()
    assert tiny(ocarl_ppo, flags)["started_from"] == result("whole")["started_from"]
    assert same(checkpoint()["agent"], checkpoint("whole")["agent"])


@pytest.mark.parametrize(
    ("script", "flags", "cause"),
    [
        (ocarl_ppo, "--encoder impala", "--encoder patch"),
        (ocarl_ppo, "--num-heads 2", "--num-heads 4"),
        (ocarl_ppo, "--env-id toy_games:Counter-v0 --trust-detector", "size mismatch for actor"),
        (ocarl_ppo, f"--detector {SHIPPED / 'crafter.pt'} --trust-detector", "not the detector"),
        (ocarl_ppo, "--init-from nowhere", "no checkpoint file at nowhere"),
        (cnn_ppo, "", "file of ocarl_ppo.py"),
    ],
)
def test_weights_that_do_not_fit_are_refused_with_the_cause(script, flags, cause):
    assert cause in refusal(script, f"{TINY} --init-from {AGENT} {flags}") and not Path("run").exists()


def test_an_agent_that_is_handed_its_detector_reads_no_file(monkeypatch):
    detector = ocarl_ppo.load(SHIPPED / "hunter.pt", "detector")
    monkeypatch.setattr(ocarl_ppo, "load", None)
    agent = ocarl_ppo.Agent(ocarl_ppo.Args(), 9, detector)
    kinds = np.array(agent.names)[ocarl_ppo.perceive(agent, FRAMES)[1]]
    assert np.array_equal(kinds, np.array(hunter_env.HUNTER_KINDS)[hunter_env.read_grids(FRAMES).reshape(-1, 64)])
