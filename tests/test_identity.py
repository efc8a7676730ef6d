"""A run's identity: its script, settings, code, game, detector and first weights. Another is never taken for it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cnn_ppo
import hunter_env
import ocarl_ppo
import ocarl_report
from helpers import ROOT, SEED_FLAG, SHIPPED, TINY, checkpoint, copy_project, crash, refusal, replace_in, result, tiny

pytestmark = pytest.mark.slow
AGENT = SHIPPED / "ocarl_ppo-agent.pt"
ANOTHER_LOSS = "- args.ent_coef *", "+ args.ent_coef *"


def report(*flags):
    ocarl_report.main([".", "--out", "report", *flags])
    return Path("report/report.md").read_text()


def run(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("old", "new", "is_change"),
    [
        ("# discount factor", "# gamma\n", False),
        ("Plain PPO (Schulman", "My PPO (Schulman", False),
        ("GAE (Schulman et al. 2016)", "GAE", False),
        ('"ent_coef": 0.02', '"ent_coef": 0.03', False),  # a preset's values are stored with a run
        (*ANOTHER_LOSS, True),
        ("1e-8", "1e-7", True),
        ("MLP_WIDTH = 256", "MLP_WIDTH = 256.0", True),
        ("gamma: Share = 0.99", "gamma: Share = 0.9", True),
        ("    return advantages", "        return advantages", True),
    ],
)
def test_code_has_changed_when_its_syntax_tree_has(old, new, is_change):
    shutil.copy(cnn_ppo.__file__, "copy.py")
    replace_in("copy.py", old, new)
    assert (hunter_env.code_id("copy.py") != cnn_ppo.CODE) == is_change


def test_code_keeps_the_id_that_stored_runs_know_from_python_3_11():
    imports = "import os\nfrom math import pi\n"
    function = 'def area(r: float = 0) -> float:\n    return {k: pi * r**2 for k in f"{os.sep!r:>2}"}\n'
    Path("copy.py").write_text(imports + function)
    assert hunter_env.code_id("copy.py") == "3713878a"


def test_edited_code_never_takes_the_old_codes_result_for_its_own(edit):
    first = tiny(edit())
    edited = edit(*ANOTHER_LOSS)
    for flags in (TINY, "--eval-only --run-dir run"):
        assert re.search("my_ppo.py has changed.*--exp-name.*--trust-code", refusal(edited, flags))
    assert tiny(edited, "--trust-code") == first
    tiny(edited, "--seed 2 --run-dir second")
    assert "±" not in report().split("### Learning")[1] and "±" in report("--trust-code").split("### Learning")[1]


def test_a_run_goes_on_under_other_code_only_on_trust_and_then_names_both(edit, monkeypatch):
    flags, original = f"{TINY} --total-timesteps 96 --save-every 32", edit()
    crash(original, flags, 32, monkeypatch)
    edited = edit(*ANOTHER_LOSS)
    assert "--trust-code" in refusal(edited, flags)
    crash(edited, f"{flags} --trust-code", 64, monkeypatch)
    edited.main(flags.split())
    assert result()["code"] == f"{original.CODE}+{edited.CODE}"
    assert "--trust-code" in refusal(edit(), flags)


def test_other_codes_answer_never_replaces_the_first(edit):
    tiny(edit())
    edit().main("--eval-only --run-dir run".split())
    edit(*ANOTHER_LOSS).main("--eval-only --run-dir run --trust-code".split())
    answers = [result(folder) for folder in Path("run/eval").iterdir()]
    assert len({x["code"] for x in answers}) == 2 and {x["weights_id"] for x in answers} == {result()["weights_id"]}


def test_a_released_run_is_refused_once_the_script_is_edited():
    shutil.unpack_archive(ROOT / "tests/fixtures/format1/cnn_ppo-stopped.zip")
    copy_project()
    replace_in("cnn_ppo.py", *ANOTHER_LOSS)
    assert "cnn_ppo.py has changed" in run("cnn_ppo.py", *TINY.split()).stderr


def test_an_edited_hunter_is_another_game_with_references_of_its_own():
    tiny(cnn_ppo)
    copy_project("mine")
    replace_in("mine/hunter_env.py", "CLEAR_BONUS = 5.0", "CLEAR_BONUS = 50.0")
    assert "the game has changed" in run("mine/cnn_ppo.py", *TINY.split()).stderr
    assert run("mine/cnn_ppo.py", *TINY.split(), "--seed", "2", "--run-dir", "second").returncode == 0
    sections = report().split("\n## ")[1:]
    assert [re.search(r"\*scripted\* \| (\d+)", section)[1] for section in sections] == ["7", "52"]


def test_a_game_of_ones_own_has_changed_when_a_file_that_it_imports_has():
    Path("rules.py").write_text("PAY = 1")
    game = (
        "import gymnasium, odd_games\nfrom rules import PAY\ngymnasium.register('G-v0', odd_games.lamp_with(pay=PAY))"
    )
    Path("mine.py").write_text(game)
    code = f"import sys; sys.path += {[str(ROOT), str(ROOT / 'tests')]}; import hunter_env; "

    def version():
        return run("-B", "-c", code + "print(hunter_env.game_code('mine:G-v0'))").stdout

    first = version()
    Path("rules.py").write_text("PAY = 1  # a step")
    assert version() == first != ""
    Path("rules.py").write_text("PAY = 2")
    assert version() not in (first, "")


@pytest.mark.parametrize("name", ["tracking_coef", "greedy_eps", "seed_steps", "eval_noise"])
def test_a_new_setting_has_a_folder_a_row_and_a_column_whatever_its_name(name, edit):
    script = edit(SEED_FLAG, f"    {name}: Share = 0.0\n{SEED_FLAG}")
    for value in ("0.1", "0.9"):
        script.main([*TINY.replace(" --run-dir run", "").split(), script.flag(name), value])
    text = report()
    assert len(list(Path("runs").iterdir())) == 2 and f"{name}=0.1" in text and f"{name}=0.9" in text
    assert name in Path("report/runs.csv").read_text().splitlines()[0].split(",")


def test_first_weights_may_move_but_not_be_replaced():
    tiny(cnn_ppo, "--run-dir a")
    tiny(cnn_ppo, "--run-dir b --seed 2")
    tuned = tiny(cnn_ppo, "--init-from a")
    Path("a").rename("moved")
    assert tiny(cnn_ppo, "--init-from moved") == tiny(cnn_ppo, "--init-from a") == tuned
    Path("text").write_text("weights")
    assert "source has changed" in refusal(cnn_ppo, f"{TINY} --init-from b")
    assert "not a checkpoint" in refusal(cnn_ppo, f"{TINY} --init-from text")
    assert "--init-from None" in refusal(cnn_ppo, f"{TINY} --seed 2 --init-from moved --run-dir b")


def test_a_result_records_every_task_in_its_ancestry():
    tiny(cnn_ppo, "--env-id Hunter-Z4C4-v0 --run-dir a")
    tiny(cnn_ppo, "--init-from a --run-dir b")
    outcome = tiny(cnn_ppo, "--init-from b --env-id Hunter-Z2C2-v0")
    assert outcome["started_from"]["tasks"] == ["Hunter-Z4C4-v0", "Hunter-Z1C1-v0"] and "never saw" not in report()


def test_weights_that_were_never_trained_are_no_source():
    refusal(cnn_ppo, f"{TINY} --learning-rate 1e9 --update-epochs 2 --run-dir diverged")
    assert "no checkpoint" in refusal(cnn_ppo, f"{TINY} --init-from diverged")
    torch.save(torch.load(AGENT) | {"step": 0}, "early.pt")
    assert "step 0" in refusal(ocarl_ppo, f"{TINY} --init-from early.pt")


@pytest.mark.parametrize("flag", ["", "--detector weights/hunter.pt"])
def test_a_replaced_detector_is_refused_with_or_without_the_checkpoint(flag, monkeypatch):
    shutil.copytree(SHIPPED, "weights")
    monkeypatch.setattr(ocarl_ppo, "WEIGHTS", Path("weights"))
    trained = tiny(ocarl_ppo, flag)
    torch.save(torch.load("weights/hunter.pt") | {"id": "retrained"}, "weights/hunter.pt")
    assert "is not the detector" in refusal(ocarl_ppo, f"{TINY} {flag}")
    assert ocarl_ppo.train(ocarl_ppo.parse_args("--eval-only --run-dir run".split()))["eval"] == trained["eval"]
    Path("run/checkpoint.pt").unlink()
    assert "detector has changed" in refusal(ocarl_ppo, f"{TINY} {flag}")


def test_an_evaluation_refuses_a_detector_that_it_would_not_use():
    tiny(ocarl_ppo, f"--detector {SHIPPED / 'hunter.pt'}")
    Path("text").write_text("a detector")
    for detector in ("nowhere", "text", SHIPPED / "crafter.pt"):
        assert str(detector) in refusal(ocarl_ppo, f"--eval-only --run-dir run --detector {detector}")
    assert not Path("run/eval").exists() and checkpoint()["step"] == 64


def test_objects_can_be_dropped_in_evaluation_alone_and_get_a_row_apart():
    whole, thinned = (
        ocarl_ppo.train(ocarl_ppo.parse_args(f"--pretrained --eval-episodes 20 {flag}".split()))
        for flag in ("", "--drop-prob 0.9")
    )
    assert thinned["eval"]["Hunter-Z4C4-v0"] != whole["eval"]["Hunter-Z4C4-v0"]
    assert "| OCARL, shipped, tested with p = 0.9" in report()
