"""COCO and LabelMe files: which images they list, and each object drawn as their own tools do."""

import base64
import collections
import dataclasses
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool
from PIL import Image, ImageDraw

from hst_jax.errors import UserError
from hst_jax.io.raster import check_extent

MAX_BYTES = 1000 * 2**20
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # LabelMe's

Inside = Bool[np.ndarray, "height width"]


@dataclasses.dataclass(frozen=True)
class Drawing:
    """One image's objects. Without any, the image is a negative."""

    source: Path
    image: str  # as the file spells it
    shape: tuple[int, int]
    objects: list[tuple[str, dict[str, Any]]]  # with their class
    is_coco: bool

    def regions(self) -> Iterator[tuple[str, Inside]]:
        check_extent(self.source, *self.shape)
        draw = _coco_object if self.is_coco else _labelme_shape
        for name, record in self.objects:
            try:
                yield name, draw(record, *self.shape)
            except (KeyError, TypeError, ValueError, OSError, OverflowError) as error:
                raise UserError(
                    f"{self.source}: a '{name}' of {self.image} cannot be drawn ({error}). "
                    "Draw it again, or delete it."
                ) from None


@dataclasses.dataclass(frozen=True)
class Annotations:
    drawings: list[Drawing]
    classes: list[str]  # those that the file declares, in its order
    boxes: int = 0  # objects that have a box and no outline


def read_annotations(path: Path) -> Annotations | None:
    """None for JSON of another kind."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is above the limit of {MAX_BYTES >> 20} MB. Export it in parts.")
    try:
        content = json.loads(path.read_bytes())
        keys = content.keys() if isinstance(content, dict) else set()
        if {"images", "annotations", "categories"} <= keys:
            return _coco(path, content)
        return _labelme(path, content) if {"shapes", "imagePath"} <= keys else None
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is no valid annotation file ({cause}). Export it again.") from None


def _coco(path: Path, content: dict[str, Any]) -> Annotations:
    categories = sorted(content["categories"], key=lambda category: category["id"])
    names = {category["id"]: str(category["name"]) for category in categories}
    objects, boxes = collections.defaultdict(list), 0
    for record in content["annotations"]:
        objects[record["image_id"]].append((names[record["category_id"]], record))
        boxes += not record.get("segmentation")
    # Roboflow adds an unused category as the parent of all others.
    parents = {category.get("supercategory") for category in categories}
    used = {name for found in objects.values() for name, _ in found}
    classes = [name for name in names.values() if name in used or name not in parents]
    ids = [image["id"] for image in content["images"]]
    if len(set(ids)) < len(ids) or objects.keys() - set(ids):
        raise ValueError("its images' ids repeat, or an object has the id of no image")
    drawings = [
        Drawing(
            path, str(i["file_name"]), (int(i["height"]), int(i["width"])), objects[i["id"]], True
        )
        for i in content["images"]
    ]
    return Annotations(drawings, classes, boxes)


def _coco_object(record: dict[str, Any], height: int, width: int) -> Inside:
    from pycocotools import mask

    outline = record["segmentation"]
    if isinstance(outline, list):
        # A polygon of two points has no area, and pycocotools would take it for a box.
        polygons = [polygon for polygon in outline if len(polygon) >= 6]
        if not polygons:
            return np.zeros((height, width), bool)
        # It walks every edge pixel by pixel, in memory.
        if not np.abs(np.concatenate(polygons)).max() < 10 * max(height, width):
            raise ValueError("a point lies far outside the image")
        runs = mask.merge(mask.frPyObjects(polygons, height, width))
    elif list(outline["size"]) != [height, width]:
        raise ValueError("its size is not the image's")
    else:
        is_packed = isinstance(outline["counts"], str)
        runs = outline if is_packed else mask.frPyObjects(outline, height, width)
    return mask.decode(runs) > 0


def _labelme(path: Path, content: dict[str, Any]) -> Annotations:
    shape = int(content["imageHeight"]), int(content["imageWidth"])
    objects = [(str(record["label"]), record) for record in content["shapes"]]
    return Annotations([Drawing(path, str(content["imagePath"]), shape, objects, False)], [])


def _labelme_shape(record: dict[str, Any], height: int, width: int) -> Inside:
    canvas = Image.new("L", (width, height))
    pen, points = ImageDraw.Draw(canvas), [(x, y) for x, y in record["points"]]
    kind, (x, y) = record.get("shape_type") or "polygon", np.array(points).reshape(-1, 2).T
    if kind in ("polygon", "oriented_rectangle"):
        pen.polygon(points, fill=1, outline=1)
    elif kind == "rectangle":
        pen.rectangle((x.min(), y.min(), x.max(), y.max()), fill=1, outline=1)
    elif kind in ("circle", "point") and len(points) == 1 + (kind == "circle"):
        radius = math.dist(*points) if kind == "circle" else _POINT_RADIUS
        pen.ellipse((x[0] - radius, y[0] - radius, x[0] + radius, y[0] + radius), fill=1, outline=1)
    elif kind in ("line", "linestrip"):
        pen.line(points, fill=1, width=_LINE_WIDTH)
    elif kind == "mask":
        patch = Image.open(io.BytesIO(base64.b64decode(record["mask"])), formats=["PNG"])
        canvas.paste(patch.convert("L"), (int(x.min()), int(y.min())))
    else:
        raise ValueError(f"a {kind} of {len(points)} points is no shape that LabelMe exports")
    return np.asarray(canvas) > 0
