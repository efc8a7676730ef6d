"""Pretraining from screenshots and arrays, as people save them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import hunter_env
import ocarl_ppo
import space_pretrain as space
from helpers import refusal, result, tiny

FRAMES = hunter_env.make_envs("Hunter-Z4C4-v0", 6).reset(seed=0)[0]
MEDIAN_CUT = Image.Quantize.MEDIANCUT  # it keeps a frame's colours, where they fit
GREY = FRAMES[..., 1:2].repeat(3, 3)


def turned(frame, path):
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn me clockwise"
    Image.fromarray(np.rot90(frame)).save(path, exif=exif, quality=100, subsampling=0)


@pytest.mark.parametrize(
    ("ending", "save", "expected", "error"),
    [
        ("png", lambda x, path: Image.fromarray(x).save(path), FRAMES, 0),
        ("PNG", lambda x, path: Image.fromarray(x).convert("RGBA").save(path), FRAMES, 0),
        ("png", lambda x, path: Image.fromarray(x).quantize(256, MEDIAN_CUT).save(path), FRAMES, 0.5),
        ("png", lambda x, path: Image.fromarray(x[..., 1]).save(path), GREY, 0),
        ("png", lambda x, path: Image.fromarray(x[..., 1]).convert("LA").save(path), GREY, 0),
        ("png", lambda x, path: Image.fromarray(x[..., 1].astype(np.uint16) * 257).save(path), GREY, 0),
        ("png", lambda x, path: Image.fromarray(x.repeat(3, 0).repeat(5, 1)).save(path), FRAMES, 0),
        ("png", lambda x, path: Image.fromarray(np.dstack([x, x[..., 0] * 0 + 51])).save(path), FRAMES / 5, 0.5),
        ("JPG", lambda x, path: Image.fromarray(x.repeat(4, 0).repeat(4, 1)).save(path, quality=90), FRAMES, 3),
        ("jpeg", lambda x, path: Image.fromarray(x).convert("CMYK").save(path, quality=100), FRAMES, 1),
        ("jpg", turned, FRAMES, 1),
    ],
    ids=["plain", "alpha", "palette", "grey", "grey alpha", "16 bit", "size", "translucent", "jpeg", "cmyk", "exif"],
)
def test_screenshots_are_read_among_stray_files(ending, save, expected, error):
    Path("shots/monday").mkdir(parents=True)
    for name in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt"):
        Path("shots", name).write_text("stray")
    for i, frame in enumerate(FRAMES):
        save(frame, f"shots/{'monday/' * (i > 3)}{i}.{ending}")
    frames = space.read_frames(Path("shots"), 100)
    assert frames.dtype == np.uint8 and np.abs(frames - expected.astype(float)).mean() <= error


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (FRAMES, FRAMES),
        (FRAMES.astype(np.int64), FRAMES),
        (FRAMES.astype(np.float32), FRAMES),
        (FRAMES / 255, FRAMES),
        (np.asfortranarray(FRAMES), FRAMES),
        (FRAMES.transpose(0, 3, 1, 2), FRAMES),
        (FRAMES.repeat(2, 1), FRAMES),
        (np.concatenate([FRAMES, np.full((6, 64, 64, 1), 255, np.uint8)], 3), FRAMES),
        (FRAMES[..., 1], GREY),
        (FRAMES[..., 1:2], GREY),
    ],
)
def test_arrays_are_read(array, expected):
    np.save("frames.npy", array)
    assert (space.read_frames(Path("frames.npy"), 100) == expected).all()
    assert (space.read_frames(Path("frames.npy"), 3) == expected[::2]).all()


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (FRAMES[0], "shape (64, 64, 3)"),
        (FRAMES[0].transpose(2, 0, 1), "shape (3, 64, 64)"),
        (FRAMES[:, :3], "shape (6, 3, 64, 3)"),
        (FRAMES.reshape(6, -1), "shape"),
        (FRAMES[None], "shape"),
        (FRAMES[:0], "0 values"),
        (FRAMES > 100, "bool"),
        (FRAMES / 255 - 0.5, "scale"),
        (FRAMES / 100, "scale"),
        (FRAMES.astype(np.uint16) * 257, "scale"),
        (FRAMES * np.nan, "nan"),
        (FRAMES[[0, 0]], "copies"),
        (np.array([{}]), "not a whole .npy"),
    ],
)
def test_an_ambiguous_array_is_refused_with_the_cause(array, cause):
    np.save("frames.npy", array)
    assert cause in refusal(space, "--frames frames.npy") and not Path("runs").exists()


def test_a_folder_or_file_that_cannot_be_used_is_refused_with_the_cause():
    Path("shots").mkdir()
    assert "no PNG or JPEG" in refusal(space, "--frames shots")
    Image.fromarray(FRAMES[0]).save("shots/a.png")
    assert "one picture" in refusal(space, "--frames shots")
    assert "neither a folder" in refusal(space, "--frames shots/a.png")
    Path("shots/b.png").write_bytes(Path("shots/a.png").read_bytes()[:300])
    assert "b.png" in refusal(space, "--frames shots")
    Image.new("RGBA", (9, 9)).save("shots/b.png")
    assert "b.png is wholly transparent" in refusal(space, "--frames shots")
    np.save("shots/c.npy", FRAMES)
    assert "c.npy" in refusal(space, "--frames shots")
    for size in (0, 5000):
        Path("cut.npy").write_bytes(Path("shots/c.npy").read_bytes()[:size])
        assert "not a whole .npy" in refusal(space, "--frames cut.npy")


@pytest.mark.slow
def test_a_detector_from_screenshots_serves_an_agent():
    Path("shots").mkdir()
    for i, frame in enumerate(hunter_env.make_envs("Hunter-Z4C4-v0", 50).reset(seed=0)[0]):
        Image.fromarray(frame.repeat(2, 0).repeat(2, 1)).save(f"shots/{i}.png")
    space.main("--frames shots --train-steps 150 --run-dir detector".split())
    assert "discovery" not in result("detector") and result("detector")["clusters"]["boxes_per_frame"] > 5
    assert tiny(ocarl_ppo, "--detector detector/detector.pt")["steps"] == 64
    Path("shots/0.png").unlink()
    assert "frames has changed" in refusal(space, "--frames shots --train-steps 150 --run-dir detector")


def save_pictures(folder, frames):
    Path(folder).mkdir(parents=True)
    for i, frame in enumerate(frames):
        Image.fromarray(frame).save(f"{folder}/{i}.png")


def test_a_linked_folder_is_followed_once():
    save_pictures("shots", FRAMES[:2])
    save_pictures("elsewhere", FRAMES[2:])
    Path("shots/more").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../shots")
    assert np.array_equal(space.read_frames(Path("shots"), 100), FRAMES)


def test_the_pictures_of_a_run_are_not_frames():
    save_pictures("shots", FRAMES)
    Path("shots/runs/first").mkdir(parents=True)
    Path("shots/runs/first/checkpoint.pt").touch()
    for name in ("boxes.png", "categories.png"):
        Image.fromarray(FRAMES[0]).save(f"shots/runs/first/{name}")
    assert np.array_equal(space.read_frames(Path("shots"), 100), FRAMES)


@pytest.mark.parametrize(("count", "limit"), [(201, 200), (399, 200), (200, 200), (7, 200), (1000, 3)])
def test_as_many_frames_are_kept_as_were_asked_for_from_all_over(count, limit):
    kept = space.spread(range(count), limit)
    gaps = np.diff([*kept, count])
    assert len(kept) == min(count, limit) and gaps.min() >= 1 and gaps.max() - gaps.min() <= 1


def test_reading_pictures_shows_progress_on_a_terminal(monkeypatch, capsys):
    save_pictures("shots", FRAMES)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    space.read_frames(Path("shots"), 100)
    assert "0/6" in capsys.readouterr().err
