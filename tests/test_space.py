"""SPACE, the clustering and the shipped detectors."""

import math
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.decomposition import IncrementalPCA
from torch.distributions import Normal, kl_divergence

import hunter_env
import space_pretrain as space
from helpers import SHIPPED, checkpoint, curves, refusal, result, same


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def shipped(game="hunter"):
    file = space.load(SHIPPED / f"{game}.pt", "detector")
    detector = space.Detector(len(file["names"]), file["relative"])
    detector.load_state_dict(file["weights"])
    return detector, file["names"]


def test_the_bernoulli_kl_is_not_clamped():
    logit = torch.tensor(8.8, requires_grad=True)
    kl = space.bernoulli_kl(logit, 1e-10)
    assert kl.item() == pytest.approx(23.02, abs=0.01) and torch.autograd.grad(kl, logit)[0].isfinite()
    assert space.bernoulli_kl(torch.tensor(0.0), 0.1).item() == pytest.approx(0.5 * math.log(0.25 / 0.09))


def test_the_gaussian_terms_match_torchs_distributions():
    mean, std, other = torch.randn(5, 3), torch.rand(5, 3) + 0.1, torch.randn(5, 3)
    expected = kl_divergence(Normal(mean, std), Normal(other, 0.3)).sum(1)
    torch.testing.assert_close(space.gaussian_kl(mean, std, other, 0.3), expected)
    a, b = torch.rand(2, 3, 4, 4)
    torch.testing.assert_close(space.pixel_log_likelihood(a, b, torch.tensor(0.2)), Normal(b, 0.2).log_prob(a).sum(0))


def test_stick_breaking_by_hand():
    assert space.stick_breaking(torch.tensor([[0.2, 0.5, 0.9]]).logit()).exp()[0].tolist() == pytest.approx(
        [0.2, 0.4, 0.4]
    )
    assert space.stick_breaking(torch.randn(1, 1)).item() == 0


def test_the_elbo_is_appendix_bs_mixture_less_the_kls(monkeypatch):
    model, images = (
        space.Space(space.Args(background_components=2), torch.full((3, 64, 64), 0.5)),
        torch.full((1, 3, 64, 64), 0.5),
    )
    foreground = images + 0.1, torch.full((1, 64, 64), 0.25), {"kl_what": torch.tensor([7.0])}
    log_pi = torch.tensor([0.4, 0.6]).log()[None, :, None, None]
    monkeypatch.setattr(model.foreground, "forward", lambda *_: foreground)
    monkeypatch.setattr(
        model.background, "forward", lambda *_: (log_pi, torch.stack([images, images - 0.2], 1), torch.tensor([2.0]))
    )

    def density(error, sigma):
        return (math.exp(-0.5 * (error / sigma) ** 2) / (sigma * math.sqrt(2 * math.pi))) ** 3

    for progress, alpha in ((1.0, 0.25), (0.0, 0.1)):  # alpha is held at first
        pixel = alpha * density(0.1, 0.15) + (1 - alpha) * (0.4 * density(0, 0.1) + 0.6 * density(0.2, 0.1))
        assert model(images, progress)[0].item() == pytest.approx(4096 * math.log(pixel) - 9, abs=0.2)


def test_every_part_of_space_is_trained_by_the_elbo():
    model = space.Space(space.Args(background_components=3), torch.rand(3, 64, 64))
    model(torch.rand(2, 3, 64, 64), 0.5)[0].backward()
    idle = {name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()}
    assert idle == {"foreground.detector.category.weight", "foreground.detector.category.bias"}


def test_a_glimpse_is_the_pixels_in_its_box():
    images = torch.rand(1, 3, 64, 64)
    glimpse = space.Detector(1).crop(images, torch.tensor([[[14.0, 37.0]]]), torch.full((1, 1, 2), 8.0))
    torch.testing.assert_close(glimpse.view(3, 8, 8), images[0, :, 33:41, 10:18])


@pytest.mark.parametrize("object_size", [5.0, 8.3, 13.0])
def test_painting_in_windows_equals_painting_whole_canvases(object_size):
    foreground = space.Foreground(object_size, relative=False)
    sprites, z_pres, z_depth = torch.rand(1, 64, 4, 8, 8), torch.rand(1, 64), torch.randn(1, 64)
    centre = foreground.detector.cell_centres + 14 * (torch.rand(1, 64, 2) - 0.5)
    size = object_size * (1 - 0.2 * torch.rand(1, 64, 2))
    alpha = sprites[0, :, 3:] * z_pres[0, :, None, None, None]
    weight = alpha * (-z_depth[0, :, None, None, None]).sigmoid()
    pixels = torch.stack(torch.meshgrid(torch.arange(64), torch.arange(64), indexing="xy"), 2) + 0.5
    grid = 2 * (pixels - centre[0, :, None, None]) / size[0, :, None, None]
    layers = torch.cat([weight * alpha * sprites[0, :, :3], weight * alpha, weight], 1)
    canvas = F.grid_sample(layers, grid, align_corners=False).sum(0)
    colours, coverage = foreground.paint(sprites, z_pres, z_depth, centre, size)
    torch.testing.assert_close(torch.cat([colours[0], coverage]), canvas[:4] / (canvas[4] + 1e-3), atol=1e-3, rtol=0)


def test_a_box_labels_the_cell_of_its_centre_and_the_surer_box_wins(monkeypatch):
    detector, images = space.Detector(3), torch.zeros(1, 3, 64, 64)
    images[0, 0, :, :12], images[0, 1, :, 12:] = 1, 1  # red on the left, green on the right
    detector.category.weight.data = torch.eye(3).repeat_interleave(64, 1)
    detector.category.bias.data.zero_()
    logit, mean = torch.full((1, 64), -5.0), torch.zeros(1, 64, 5)
    mean[..., :2] = -3  # small boxes
    mean[0, [8, 10], 2] = torch.tensor([0.7, -0.7]).atanh()  # cells 8 and 10 both reach into cell 9
    monkeypatch.setattr(detector, "propose", lambda _: (logit, mean, None))
    for sureness, label in (([0.9, 0.99, 0.79], 2), ([0.99, 0.9, 0.79], 1)):
        logit[0, [8, 10, 30]] = torch.tensor(sureness).logit()
        assert space.label_cells(detector, images)[0].tolist() == [0] * 9 + [label] + [0] * 54


def test_the_folded_layer_is_pca_then_kmeans():
    (detector, _), frames = (
        shipped("crafter"),
        np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8),
    )
    frames, detector.relative = frames.repeat(8, 1).repeat(8, 2), False
    space.cluster(detector, frames, space.Args(num_categories=5))
    objects = space.find_objects(detector, frames)[2]
    points = IncrementalPCA(4, batch_size=4096).fit_transform(objects.numpy())
    assert (
        detector.category(objects).argmax(1).tolist()
        == KMeans(5, n_init=10, random_state=1).fit_predict(points).tolist()
    )


@pytest.mark.slow
def test_the_silhouette_finds_hunters_four_kinds():
    frames, _ = space.collect("Hunter-Z4C4-v0", 300, seed=0)
    assert space.cluster(shipped()[0], frames, space.Args(num_categories="auto"))["num_categories"] == 4


def test_the_scores_by_hand():
    truth, labels = np.array([[[0, 0, 0, 1, 1, 1, 2, 2]]]), np.array([[[0, 0, 2, 2, 2, 0, 1, 1]]])
    scores, names = space.score(labels, truth, ("background", "a", "b"), 3)
    assert names == ["b", "a", "unnamed"] and scores["recall"] == {"a": 2 / 3, "b": 1}
    assert (scores["cell_accuracy"], scores["precision"]) == (6 / 8, 4 / 5)
    assert scores["ari"] == pytest.approx((2 - 0.8) / (3 - 0.8))


@pytest.mark.parametrize("task", ["Z4C4", "Z1C0", "Z0C1", "Z8C8"])
def test_the_shipped_hunter_detector_sees_the_true_board(task):
    (detector, names), (frames, grids) = shipped(), space.collect(f"Hunter-{task}-v0", 2000, seed=12345)
    kinds = np.array([0, *map(hunter_env.HUNTER_KINDS.index, names)])[space.label_tiles(detector, frames, 8)]
    assert (kinds == grids).mean() >= 0.995
    assert all((kinds[grids == kind] == kind).mean() >= 0.99 for kind in np.unique(grids))


@pytest.mark.slow
def test_the_shipped_crafter_detector_meets_its_targets_on_new_episodes():
    (detector, names), (frames, grids) = shipped("crafter"), space.collect("Crafter-v0", 6000, seed=12345)
    scores, _ = space.score(
        space.label_tiles(detector, frames, 7), grids, hunter_env.game_for("Crafter-v0").kinds, len(names)
    )
    assert min(scores["recall"]["tree"], scores["recall"]["cow"]) >= 0.65
    assert scores["recall"]["grass"] <= 0.03 and scores["ami"] >= 0.7 and len(names) == 8


@pytest.mark.slow
def test_a_short_pretraining_finds_the_objects_and_writes_its_files():
    space.main("--num-frames 5000 --train-steps 600 --run-dir run".split())
    found, file = result()["discovery"], torch.load("run/detector.pt", weights_only=True)
    assert min(found["recall"].values()) >= 0.99 and found["cell_accuracy"] >= 0.995
    assert sorted(file["names"]) == ["cow", "hunter", "wall", "zombie"] and Path("run/detector.pt").stat().st_size < 1e6
    assert space.changes(space.parse_args(shlex.split(file["command"])[2:]), space.Args(**file["args"])) == {}
    assert curves()["losses/elbo"][-1][1] > curves()["losses/elbo"][0][1]
    assert Image.open("run/boxes.png").width > 1000 and Image.open("run/categories.png").height == 4 * 44


@pytest.mark.slow
def test_pretraining_resumes_exactly_and_learns_nothing_from_the_truth(monkeypatch, capsys):
    flags = "--num-frames 500 --train-steps 150 --save-every 50 --device cpu --run-dir".split()
    space.main([*flags, "whole"])
    advance, collect = space.Run.advance, space.collect
    monkeypatch.setattr(space, "collect", lambda *x: (lambda frames, grids: (frames, grids[::-1]))(*collect(*x)))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(space.Run, "advance", lambda run, step, x: advance(run, step, x) or 1 / (step - 100))
        space.main([*flags, "run"])
    space.main([*flags, "run"])
    assert same(checkpoint()["model"], checkpoint("whole")["model"])
    assert result()["detector_id"] == result("whole")["detector_id"]
    assert result()["discovery"]["cell_accuracy"] < result("whole")["discovery"]["cell_accuracy"]
    space.main([*flags, "run"])
    assert "is finished" in capsys.readouterr().out


@pytest.mark.parametrize(("bias", "advice"), [(100, "every cell fires.*--sigma"), (-100, "no cell fires.*--sigma")])
def test_a_detector_that_fires_everywhere_or_nowhere_fails_with_advice(bias, advice):
    detector, _ = shipped()
    detector.grid[-1].bias.data[0] = bias
    with pytest.raises(SystemExit, match=advice):
        space.check_objects(space.Args(), detector, space.collect("Hunter-Z4C4-v0", 50, 0)[0])
    assert Path("boxes-refused.png").exists()


def test_a_failed_pretraining_leaves_no_detector():
    assert "no cell fires" in refusal(space, "--num-frames 100 --train-steps 1 --run-dir run")
    assert not Path("run/detector.pt").exists() and not Path("run/result.json").exists()


@pytest.mark.slow
def test_another_number_of_categories_clusters_again_and_keeps_the_earlier_detector(monkeypatch):
    flags = "--num-frames 500 --train-steps 150 --run-dir run".split()
    space.main(flags)
    first, detector = result(), Path("run/detector.pt").read_bytes()
    monkeypatch.setattr(space, "elbo_step", None)
    space.main([*flags, "--num-categories", "3"])
    assert result()["args"]["num_categories"] == len(torch.load("run/detector.pt")["names"]) == 3
    kept = Path(f"run/earlier-{first['detector_id']}")
    assert (kept / "detector.pt").read_bytes() == detector and result(kept) == first
    assert "--sigma" in refusal(space, " ".join([*flags, "--sigma", "0.2"]))
