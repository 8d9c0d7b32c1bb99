"""Write a model for other runtimes, and check the file against the JAX model."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import flax.linen as nn
import jax
import numpy as np
from etils import epath
from scipy import ndimage

from hst_jax.config.plan import STANDARD
from hst_jax.errors import UserError, unknown_name
from hst_jax.inference.export_formats import FORMATS, Runner, raw_shape, takes_spacing
from hst_jax.inference.network import jit_for_inference
from hst_jax.inference.segmenter import PathLike, Segmenter, forward_function
from hst_jax.io.output_folder import OutputFolder, free_name
from hst_jax.io.raster import Raster
from hst_jax.io.scans import Scan, scan_from_array
from hst_jax.runs.cleanup import Cleanup
from hst_jax.runs.weights import StoredWeights, load_weights

TOLERANCE = 1e-3  # of a logit, relative to the largest where that is above 1
AGREEMENT = 0.995  # the least share of pixels that a raw file labels as `predict` does
RAW_TYPES = ("uint8", "uint16", "int16", "float32")
_MAX_WEIGHT_BYTES = 2 * 10**9  # both formats are one buffer of at most 2 GiB
_REMEDY = "so nothing was written.\nTry the other format, or the versions of requirements.txt."


@dataclasses.dataclass(frozen=True)
class Exported:
    path: epath.Path
    input_shape: tuple[int | str, ...]  # without a batch; a name stands for any length
    class_names: tuple[str, ...]
    largest_difference: float  # between the file's logits and JAX's
    dtype: str = "float32"
    agreement: float | None = None  # of a raw file: the share of pixels labelled as by `predict`
    notes: tuple[str, ...] = ()  # on what is left to the caller


def export(
    workdir: PathLike,
    out: PathLike,
    format: str = "onnx",
    *,
    raw: bool = False,
    dtype: str = "",
    model: nn.Module | None = None,
) -> Exported:
    """Write one self-contained file, unless its output differs from the JAX model's.

    Args:
        workdir: a run folder, or its weights file.
        out: the file.
        format: "onnx" or "stablehlo".
        raw: map one image as decoded, of any size, to its labels. Otherwise the file maps a batch
            at the working size, in [0, 1], to logits.
        dtype: of a raw image; by default, that of the training images.
        model: the module of a run that trained one of its own.
    """
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS)
    if dtype and dtype not in RAW_TYPES:
        raise unknown_name("dtype", dtype, RAW_TYPES)
    if dtype and not raw:
        raise UserError("--dtype is the type of a raw image.\nAdd --raw.")
    path = epath.Path(out).expanduser()
    if path.is_dir() or path.suffix == ".safetensors":
        raise UserError(f"{path} is a folder or a weights file.\nUse --out=model.{format}.")
    folder = OutputFolder(path.parent, instead=str(free_name(path, path.suffix)))
    folder.check([path.name])
    stored = dataclasses.replace(load_weights(workdir), precision="float32")
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(stored.variables))
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise UserError(f"The weights take {weight_bytes / 1e9:.1f} GB; one file holds 2 GB.")

    forward = forward_function(stored, own=model)
    network = functools.partial(forward, jax.device_put(stored.variables))
    write, open_runner = FORMATS[format]
    dtype, names = dtype or _training_type(stored), tuple(stored.classes["names"])
    # Accelerators would otherwise round the reference's matrix products to 16 bits.
    with jax.default_matmul_precision("highest"):
        # Logits are checked for a raw file too: its labels of drawn images may all be background.
        raw_content = write(network, stored, dtype) if raw else None
        content = write(network, stored)
        reference = functools.partial(jit_for_inference(forward), stored.variables)
        difference = _check_logits(open_runner(content), reference, stored.plan.input_shape)
        exported = Exported(
            path, stored.plan.input_shape, names, difference, notes=_caution(stored)
        )
        if raw_content:
            agreement = _check_labels(open_runner(raw_content), stored, dtype, model)
            notes = tuple(_notes(stored))
            exported = Exported(path, raw_shape(stored), names, difference, dtype, agreement, notes)
    with folder:
        folder.write(path.name, raw_content or content)
    return exported


def _training_type(stored: StoredWeights) -> str:
    if stored.pixel_type in RAW_TYPES:
        return stored.pixel_type
    return "float32" if stored.pixel_type or stored.volumes or stored.window else "uint8"


def _caution(stored: StoredWeights) -> tuple[str, ...]:
    plan, threshold = stored.plan, (stored.cleanup or Cleanup()).threshold
    if plan.intensity or plan.crops or plan.context or threshold != Cleanup().threshold:
        return ("This run has its own intensities, windows or threshold, which only --raw holds.",)
    return ()


def _notes(stored: StoredWeights) -> Iterator[str]:
    if stored.volumes:
        yield "The axes must point to the head, the back and the patient's left (ITK's LPS)."
    if stored.plan.as_acquired:
        yield (
            f"Then move the axis of a volume's thick slices to place {stored.plan.axis}, in "
            "`image` and in any `spacing`, and move it back in `labels`."
        )
    if not stored.volumes and stored.pixel_type not in ("", "uint8"):
        yield "Of DICOM, give rescaled values, and invert MONOCHROME1."
        if not (stored.plan.intensity or stored.window):
            yield "Where a DICOM file has a window, apply it, and export with --dtype=uint8."
    if takes_spacing(stored):
        yield "Where the image has a spacing, also give `spacing`: float64, the mm along each axis."
    if removals := (stored.cleanup or Cleanup()).removals(stored.classes["names"]):
        yield f"To give the masks of `predict`, the caller must also: {'; '.join(removals)}."


def _drawn(shape: tuple[int, ...]) -> np.ndarray:
    """Blobs as well as noise: noise alone looks the same everywhere, and would hide a shift."""
    random = np.random.default_rng(0)
    knots = random.random((*shape[:-3], 6, 6, shape[-1]), np.float32)
    blobs = ndimage.zoom(knots, np.divide(shape, knots.shape), order=1, mode="nearest")
    return 0.8 * blobs + 0.2 * random.random(shape, np.float32)


def _check_logits(exported: Runner, reference: Callable, shape: tuple[int, ...]) -> float:
    """The largest difference, at two batch sizes so that the batch is seen to be free."""
    images = _drawn((2, *shape))
    expected = np.concatenate([reference(image[None]) for image in images])
    difference = np.max([np.abs(exported(images=images[:n]) - expected[:n]).max() for n in (1, 2)])
    if not difference <= TOLERANCE * max(1, np.abs(expected).max()):
        raise UserError(f"The file's logits differ from JAX's by up to {difference:.3g}, {_REMEDY}")
    return float(difference)


def _check_labels(
    exported: Runner, stored: StoredWeights, dtype: str, model: nn.Module | None
) -> float:
    """The least agreement with `predict`, before that removes components."""
    cleanup = Cleanup((stored.cleanup or Cleanup()).threshold)
    segmenter = Segmenter([dataclasses.replace(stored, cleanup=cleanup)], model=model)
    agreement = 1.0
    for image, spacing in _raw_images(stored, dtype):
        if stored.volumes:
            scan = Scan("", image, spacing, window=stored.window)
        elif stored.plan.intensity:  # each channel is data, and none is alpha
            scan = Scan("", image[None], spacing, raster=Raster(image[..., 0]))
        else:
            scan = scan_from_array(image, stored.window, spacing=spacing)
        labels = exported(image=image, **({"spacing": np.array(spacing)} if spacing else {}))
        expected = next(segmenter.stream_decoded([scan])).labels
        agreement = min(agreement, float(np.mean(labels == expected)))
    if agreement < AGREEMENT:
        raise UserError(f"The file labels only {agreement:.1%} of pixels as JAX does, {_REMEDY}")
    return agreement


def _raw_images(
    stored: StoredWeights, dtype: str
) -> Iterator[tuple[np.ndarray, tuple[float, ...] | None]]:
    """One in colour that is larger than the model's input, and a narrow grey one with a spacing."""
    plan, channels = stored.plan, raw_shape(stored)[-1]
    usual = (0, 255) if dtype == "uint8" else stored.window or (0, 4000)
    low, high = np.array(
        [usual if rule == STANDARD else rule for rule in plan.intensity or [usual]]
    ).T
    for factors, colours in (((1.83, 1.27), 3), ((0.71, 1.57), 1)):
        sides = np.ceil(np.multiply(plan.shape, factors) / (plan.zoom if plan.crops else 1))
        count = channels if isinstance(channels, int) else colours
        image = low[:count] + (high - low)[:count] * _drawn((3, *map(int, sides), count))
        if dtype != "float32":
            image = image.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        spacing = [0.9 * mm * plan.zoom for mm in plan.spacing]
        if stored.volumes:
            spacing.insert(plan.axis, 1.0)
        image = np.moveaxis(image, 0, plan.axis) if stored.volumes else image[0]
        is_spaced = colours == 1 and takes_spacing(stored)
        yield np.ascontiguousarray(image, dtype), tuple(spacing) if is_spaced else None
