"""tools/behaviour.py, on agents whose behaviour is known."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import ocarl_ppo
from helpers import ROOT, checkpoint, tiny

main = runpy.run_path(ROOT / "tools/behaviour.py")["main"]


@pytest.mark.slow
@pytest.mark.parametrize(("action", "shots"), [(4, 0), (5, 1)])
def test_shots_are_told_from_moves(action, shots):
    tiny(ocarl_ppo)
    saved = checkpoint()
    saved["agent"]["actor.bias"][action] = 100
    torch.save(saved, "run/checkpoint.pt")
    main(Path("run"), ("Hunter-Z4C4-v0",), episodes=10)
    found = json.loads(Path("runs/behaviour/run.json").read_text())["tasks"]["Hunter-Z4C4-v0"]
    assert found["shots"] == shots and (found["zombies_shot"] > 0) == shots and found["labelled_right"] == 1


@pytest.mark.slow
def test_dropped_objects_are_wrong_labels():
    tiny(ocarl_ppo, "--drop-prob 1")
    main(Path("run"), ("Hunter-Z1C1-v0",), episodes=2)
    assert json.loads(Path("runs/behaviour/run.json").read_text())["tasks"]["Hunter-Z1C1-v0"]["labelled_right"] == 0


@pytest.mark.slow
def test_another_game_is_refused():
    tiny(ocarl_ppo)
    with pytest.raises(SystemExit, match="Crafter-v0"):
        main(Path("run"), ("Crafter-v0",))
    assert not Path("runs").exists()
