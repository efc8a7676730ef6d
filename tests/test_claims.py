"""The report's verdicts on the paper's claims, on made-up results."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import hunter_env
import ocarl_report
from test_report import Z1C1, Z4C4, report, round_references, write  # noqa: F401
from tools import claims
from tools.claims import CANNOT_TELL, FAILS, HOLDS, MIXED_TASKS, SIMPLE_TASKS, Condition, difference

Z4C0, Z0C4 = "Hunter-Z4C0-v0", "Hunter-Z0C4-v0"
# Name -> settings, and returns: on a simple task, on Z4C4 from a simple task, and on Z4C4 when trained there.
AS_IN_THE_PAPER = {
    "ocarl": ({}, 9, 10, 10),
    "rrl": ({"script": "rrl_ppo"}, 3, 2, 9.5),
    "smorl": ({"script": "smorl_ppo"}, 6, 2, 2),
    "cnn": ({"script": "cnn_ppo"}, 2, 2, 2),
    "no-ocmr": ({"ocmr": False}, 9, 2, 9),
    "no-ocap": ({"ocap": False}, 9, 6, 9),
    "quarter": ({"drop_prob": 0.25}, 8, 2, 2),
    "half": ({"drop_prob": 0.5}, 7, 2, 2),
}


def verdicts(seeds=3, without_cows_module=4, **other):
    for seed in range(seeds):
        noise = 0.05 * seed
        for name, (settings, *returns) in AS_IN_THE_PAPER.items():
            simple, transfer, trained = (x + noise for x in other.get(name.replace("-", "_"), returns))
            for task in SIMPLE_TASKS:
                write(simple, seed, task=task, scores={task: simple, Z4C4: transfer}, **settings)
            write(trained, seed, task=Z4C4, **settings)
        for module, zombies, cows in ((None, 8, 8), ("zombie", 1, 8), ("cow", 8, without_cows_module)):
            write(0, seed, task=Z4C4, scores={Z4C0: zombies, Z0C4: cows}, eval_only=True, disable_module=module)
    return [claims.hardest(conditions).verdict() for conditions in judged().values()]


def judged():
    runs, notes = ocarl_report.find_runs([Path("runs")])
    return claims.judge(ocarl_report.label_runs(runs, notes), ocarl_report.references(Z4C4))


def test_results_like_the_papers_bear_out_every_claim():
    assert verdicts() == [HOLDS] * 8


def test_one_seed_can_tell_nothing():
    assert verdicts(seeds=1) == [CANNOT_TELL] * 8


@pytest.mark.parametrize(
    ("claim", "change"),
    [
        (0, {"cnn": (2, 2, 11)}),
        (1, {"rrl": (3, 2, 5)}),
        (2, {"smorl": (6, 2, 8)}),
        (3, {"rrl": (3, 8, 9.5)}),
        (4, {"ocarl": (9, 7, 10)}),
        (5, {"no_ocmr": (9, 11, 9)}),
        (6, {"half": (2, 2, 2)}),
        (7, {"without_cows_module": 8}),
    ],
)
def test_each_claim_can_fail_by_itself(claim, change):
    assert verdicts(**change) == [FAILS if number == claim else HOLDS for number in range(8)]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, [HOLDS, HOLDS]),
        ({"rrl": 12}, [FAILS, HOLDS]),
        ({"smorl": 10}, [CANNOT_TELL, HOLDS]),
        ({"cnn": 12}, [HOLDS, FAILS]),
        ({"no-ocap": 12}, [HOLDS, FAILS]),
        ({"no-ocmr": 10}, [HOLDS, CANNOT_TELL]),
    ],
)
def test_crafter_is_judged_by_the_score_of_the_final_window(change, expected):
    for name, score in ({"ocarl": 10, "rrl": 4, "smorl": 4, "cnn": 4, "no-ocap": 8, "no-ocmr": 8} | change).items():
        for seed in range(3):
            spans = {"final_window": {"score": score + 0.1 * seed}, "all": {"score": -score}}
            rest = {"episodes": 1, "return_mean": -score, "success_rates": {}}
            found = {"crafter": {key: span | rest for key, span in spans.items()}}
            write(-score, seed, task="Crafter-v0", found=found, **AS_IN_THE_PAPER[name][0])
    assert [claims.hardest(conditions).verdict() for conditions in judged().values()] == expected


def test_the_interval_is_welchs():
    rng = np.random.default_rng(0)
    for _ in range(20):
        ours, theirs = (rng.normal(0, rng.uniform(0.1, 3), rng.integers(2, 13)).tolist() for _ in range(2))
        assert difference(ours, theirs)[1:] == pytest.approx(
            stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
        )
        assert difference(ours, 0)[1:] == pytest.approx(stats.ttest_1samp(ours, 0).confidence_interval())


def test_overlapping_seeds_and_missing_runs_cannot_tell():
    assert Condition("", difference([1, 3, 5], [2, 2.5, 3])).verdict() == CANNOT_TELL
    assert Condition("", difference([5, 6], [])).verdict() == CANNOT_TELL


def test_a_sweep_beside_the_preset_does_not_enter_a_verdict():
    about = {"found": {"defaults": {"learning_rate": 0.5}}, "preset_values": {"learning_rate": 0.1}}
    for seed in (1, 2):
        write(9, seed, **about), write(1, seed, learning_rate=0.3, **about), write(5, seed, "rrl_ppo")
    rrl = judged()["RRL is competitive only on Z4C4 (Fig. 3)"]
    assert math.isnan(rrl[0].found.mean) and rrl[1].found.mean == 4


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        ({"gamma": 0, "preset_values": {"gamma": 0.99}}, "gamma"),
        ({"found": {"code": "edited"}}, "code=edited"),
        ({"script": "my_ppo"}, "my_ppo"),
    ],
)
def test_no_verdict_comes_from_other_settings_other_code_or_a_report_of_ones_own_idea(odd, named):
    for seed in (1, 2):
        write(9 + seed, seed, **odd), write(5 + seed, seed, "rrl_ppo")
    text = report()
    assert "paper's claims" not in text and named in text


@pytest.mark.slow
def test_the_report_writes_the_table_once_there_are_seeds_to_compare():
    write(9, 1), write(5, 1, "rrl_ppo")
    assert "claims" not in report()
    write(9.2, 2), write(5.2, 2, "rrl_ppo")
    text = report()
    assert "Table 2" not in text  # no run bears on it
    assert "| OCARL - RRL, on Z1C1 | 0 | 4.00 (3.39 to 4.61) | holds |" in text
    assert "(Fig. 3) | **cannot tell** | OCARL - RRL, on Z1C0/Z0C1 | 0 | no runs | cannot tell |" in text


@pytest.mark.slow
def test_shots_stand_beside_the_return_against_a_flag():
    for bonus, score, rate in ((0.02, 3, 0.05), (0.06, 9, 0.5)):
        write(0, task=MIXED_TASKS[0], ent_coef=bonus, found={"eval": {Z4C4: {"return_mean": score, "shot_rate": rate}}})
    assert "| OCARL | 0.02 | 3.00 | 0.05 |\n| OCARL | 0.06 | 9.00 | 0.50 |" in report("--against", "ent-coef")


def test_the_shot_rate_counts_only_zombies_in_line_beside_a_cow():
    def rate(policy, task=Z4C4):
        return hunter_env.evaluate(policy, task, 100).get("shot_rate")

    assert rate(hunter_env.scripted_policy) == 1 and rate(hunter_env.scripted_policy, MIXED_TASKS[1]) is None
    assert rate(lambda frames: np.zeros(len(frames), int)) == 0
    assert rate(hunter_env.blind_policy(), Z1C1) == pytest.approx(1 / 4, abs=0.07)


def robot_run(method, seed, score=0, contact=None, **settings):
    measures = {name: [] for name in ("contact_rate", "positional_displacement", "angular_displacement")}
    found = {"measure_curves": measures, "pretraining": {"steps": 50, "explorer": {"contact_rate": contact}}}
    if contact is None:
        found |= {"pretraining": None, "started_from": {"env_id": claims.FETCH_PUSH, "steps": 50, "settings": method}}
    task = claims.FETCH_PUSH
    write(score, seed, "focus_continuous", task, scores={task: score}, found=found, method=method, **settings)


@pytest.mark.parametrize(
    ("focus", "apt", "expected"), [(7, 3, HOLDS), (4, 3, FAILS), (7, 8, FAILS), (7, 7, CANNOT_TELL)]
)
def test_focus_must_touch_five_times_as_often_as_random_play_and_more_than_apt(focus, apt, expected):
    for method, percent in {"focus": focus, "apt": apt, "random": 1}.items():
        for seed in range(3):
            robot_run(method, seed, contact=(percent + 0.01 * seed) / 100)
    assert [claims.hardest(parts).verdict() for parts in judged().values()] == [expected, CANNOT_TELL]
    assert f"far more than others | **{expected}** |" in report()


def test_adaptation_is_the_mean_over_the_goals_of_seeds_that_have_them_all():
    for seed in range(3):
        for goal, score in zip(claims.GOALS, (0, 10, 20, 30), strict=True):
            robot_run("focus", seed, score + seed, goal=goal)
            robot_run("random", seed, 5 + seed, goal=goal)
    robot_run("focus", 3, 1, goal="left")
    text = report()
    assert "| 1.00 ± 1.30 | 11.00 ± 2.48 | 21.00 ± 2.48 | 31.00 ± 2.48 | 16.00 ± 2.48 (15.00, 16.00, 17.00) |" in text
    assert "sparse rewards | **holds** |" in text and "| 10.00 (7.73 to 12.27) |" in text
