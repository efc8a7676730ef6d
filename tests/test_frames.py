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
        ("png", lambda x, path: Image.fromarray(x).quantize(256).save(path), FRAMES, 0.5),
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


def test_a_detector_from_screenshots_serves_an_agent():
    Path("shots").mkdir()
    for i, frame in enumerate(hunter_env.make_envs("Hunter-Z4C4-v0", 50).reset(seed=0)[0]):
        Image.fromarray(frame.repeat(2, 0).repeat(2, 1)).save(f"shots/{i}.png")
    space.main("--frames shots --train-steps 150 --run-dir detector".split())
    assert "discovery" not in result("detector") and result("detector")["clusters"]["boxes_per_frame"] > 5
    assert tiny(ocarl_ppo, "--detector detector/detector.pt")["steps"] == 64
    Path("shots/0.png").unlink()
    assert "--frames shots has changed" in refusal(space, "--frames shots --train-steps 150 --run-dir detector")
