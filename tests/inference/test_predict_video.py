import cv2
import numpy as np
import pytest
from PIL import Image

from hst_jax.errors import UserError
from hst_jax.inference.outputs import predict_files
from hst_jax.inference.segmenter import Segmenter
from hst_jax.io.spreadsheet import read_csv
from tests.inference.stored import photograph, random_weights


@pytest.fixture(scope="module")
def model():
    return Segmenter([random_weights()])


def film(path, count, codec="mp4v"):
    path.parent.mkdir(exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 10, (64, 48))
    for seed in range(count):
        writer.write(photograph(seed, (48, 64)))
    writer.release()
    return path


def frames_of(path):
    capture = cv2.VideoCapture(str(path))
    return [
        frame[..., ::-1] for _, frame in (capture.read() for _ in range(99)) if frame is not None
    ]


def test_a_video_in_a_folder_gets_masks_rows_and_an_overlay(model, tmp_path):
    frames, out = frames_of(film(tmp_path / "clip.mp4", 20)), tmp_path / "out"
    Image.fromarray(frames[0]).save(tmp_path / "still.png")
    for _ in range(2):  # the overlay of the first is no input of the second
        outcome = predict_files(model, tmp_path, out, extras=["overlays", "uncertainty"])
    assert not outcome.problems
    assert [row["id"] for row in outcome.rows] == [*(f"clip/{n:06}" for n in range(20)), "still"]
    assert [row["seconds"] for row in outcome.rows[:20]] == [n / 10 for n in range(20)]
    for number, frame in enumerate(frames):
        mask = np.asarray(Image.open(out / f"clip/{number:06}.png"))
        np.testing.assert_array_equal(mask, model.predict(frame) * 255)
    assert len(list(out.glob("uncertainty/clip/*.png"))) == 20
    still = np.float32(Image.open(out / "overlays/still.png"))
    distances = [np.abs(frame - still).mean() for frame in frames_of(out / "overlays/clip.mp4")]
    assert (len(distances), np.argmin(distances)) == (20, 0)
    assert distances[0] < np.abs(frames[0] - still).mean()


def test_a_new_video_replaces_all_that_the_old_one_left(model, tmp_path):
    clip, out = film(tmp_path / "in/clip.mp4", 5), tmp_path / "out"
    predict_files(model, clip, out, extras=["overlays"])
    predict_files(model, clip, out)
    assert (out / "overlays/clip.mp4").exists()
    predict_files(model, film(clip, 3), out)
    assert sorted(path.name for path in out.glob("*/*")) == [f"{n:06}.png" for n in range(3)]
    assert len(read_csv((out / "predictions.csv").read_text())) == 3
    with pytest.raises(UserError, match="mask of another image"):
        predict_files(model, film(tmp_path / "other/clip.mp4", 2), out)


def test_frames_that_the_user_saved_are_kept(model, tmp_path):
    (tmp_path / "clip").mkdir()
    Image.fromarray(photograph(0)).save(tmp_path / "clip/000001.png")
    with pytest.raises(UserError, match="not known as hst-jax's"):
        predict_files(model, film(tmp_path / "clip.mp4", 2), tmp_path)


def test_damaged_videos_are_named(model, tmp_path, capfd):
    for name, codec in (("a.avi", "MJPG"), ("b.mp4", "mp4v"), ("c.mkv", "MJPG")):
        content = film(tmp_path / "in" / name, 20, codec).read_bytes()
        (tmp_path / "in" / name).write_bytes(content[: len(content) * 2 // 3])
    (tmp_path / "in/d.mov").write_bytes(b"")
    film(tmp_path / "in/e.mkv", 4, "MJPG").rename(tmp_path / "in/e%d \udcff.mkv")
    capfd.readouterr()
    outcome = predict_files(model, tmp_path / "in", tmp_path / "out")
    a, b, c, d = outcome.problems
    read = len(list(tmp_path.glob("out/a/*.png")))
    assert f"a.avi ends after {read} frames, but its header promises 20" in a
    assert "b.mp4 is damaged" in b
    assert "c.mkv ends after" in c
    assert "d.mov is damaged" in d
    assert len(list(tmp_path.glob("out/e*/*.png"))) == 4
