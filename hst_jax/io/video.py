"""Videos, frame by frame, through OpenCV's FFmpeg."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import UInt8

from hst_jax.errors import UserError

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts")

_USUAL_RATE = 25.0
# Some containers state only a duration, which the sound may stretch.
_SLACK_FRAMES, _SLACK_SHARE = 2, 0.02

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # an unreadable file gets our own message


class Frame(NamedTuple):
    number: int  # from 0
    seconds: float
    rate: float  # of the video, in frames a second
    pixels: UInt8[np.ndarray, "height width 3"]  # RGB, upright


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_frames(path: Path) -> Iterator[Frame]:
    """Raises UserError after the last frame that can be read, if the video should have more."""
    # Given a name, FFmpeg would take some for addresses or patterns.
    with path.open("rb") as file:
        level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
        cv2.utils.logging.setLogLevel(level)
        try:
            capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
            stated, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
            rate, count, seconds = rate if rate > 0 else _USUAL_RATE, 0, 0.0
            while (pixels := capture.read()[1]) is not None:
                seconds = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                yield Frame(count, seconds, rate, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
                count += 1
        finally:
            capture.release()
    if not count:
        raise UserError(
            f"{path} is damaged, cut short, or in a codec that cannot be read. If a player shows "
            "it, save it from there as H.264 in MP4. If not, copy it again."
        )
    reached = max(count, seconds * rate + 1)  # the rate may vary
    if stated - reached > max(_SLACK_FRAMES, _SLACK_SHARE * stated):
        raise UserError(
            f"{path} ends after {count} frames, but its header promises {stated:.0f}, so it may be "
            "damaged or cut short. Only those have masks. Copy it again."
        )


class VideoWriter:
    """MPEG-4 in an .mp4 file, at the first frame's size and rate."""

    def __init__(self, path: Path, first: Frame) -> None:
        self._size = tuple(side + side % 2 for side in first.pixels.shape[1::-1])  # must be even
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        self._writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, first.rate, self._size)
        self._path, self._count = path, 0

    def add(self, picture: UInt8[np.ndarray, "height width 3"]) -> None:
        if picture.shape[1::-1] != self._size:
            picture = cv2.resize(picture, self._size, interpolation=cv2.INTER_NEAREST)
        self._writer.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
        self._count += 1

    def close(self) -> bool:
        """Whether the file is whole. OpenCV reports no failure, not even a full disk."""
        self._writer.release()
        return cv2.VideoCapture(str(self._path)).get(cv2.CAP_PROP_FRAME_COUNT) == self._count
