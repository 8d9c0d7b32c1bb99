"""What the model sees of a case: whole images or crops, at which resolution, and which slices."""

import numpy as np
from jaxtyping import Float

from hst_jax.config.models import logit_stride
from hst_jax.config.presets import Changes
from hst_jax.data.planner.draft import Draft

# The Dice that the truth must keep with its shrunk self: as a whole image, and in crops.
KEPT_WHOLE = 0.85
_KEPT_IN_CROPS = {"cpu": 0.985, "gpu": 0.995}
_KEPT_IN_VOLUMES_ON_CPU = 0.97  # it has many more pixels to get through
SMALLEST_PRETRAINED = 96  # px; smaller images are nothing like what the encoder saw
_SMALLEST_WORKING = 160  # px; a coarse mask does not make the image's texture needless
_SQUARE = 1.25  # up to this ratio of sides, quarter turns are worth more than the ratio
_CROP_SIDES = {"cpu": (96, 192), "gpu": (192, 384)}
_THICKNESSES_A_CROP = 5
_CONTEXT_REACH = 3  # working pixels on each side


def choose_view(draft: Draft) -> None:
    facts, size = draft.facts, draft.settings.data.size
    stride, is_sized = logit_stride(draft.settings.model), "data.size" in draft.fixed
    is_held = not draft.is_unet and facts.kept_at(size / stride) >= KEPT_WHOLE
    is_scaled = bool({"plan.zoom", "plan.spacing"} & draft.fixed)
    crops = draft.fixed_or("plan.crops", facts.is_volume or is_scaled or not (is_sized or is_held))
    extent = np.multiply(facts.shape, facts.spacing or 1)
    if crops:
        zoom = _choose_resolution(draft, stride)
        sides = _crop_sides(draft, extent / extent.max() * zoom * max(facts.shape))
        reason = "Crops, half of them on labelled pixels, are predicted as overlapping windows."
    else:
        is_square = is_sized or extent.max() < _SQUARE * extent.min()
        sides = (size, size) if is_square else _rounded(size * extent / np.sqrt(extent.prod()))
        kept = facts.kept_at(max(sides) / stride)
        reason = f"Images are resized whole, at which the truth keeps a Dice of {kept:.2f}."
    keys = {"plan.crops": crops, "plan.shape": (size, size) if is_sized else sides}
    keys |= {"plan.foreground": 0.5} if crops or facts.is_volume else {}
    unshown: Changes = {"data.size": max(sides)}
    half = max(draft.fixed_or("plan.shape", ()) or sides) / 2
    # A crop's resolution is already the coarsest that keeps the masks.
    if crops or half < SMALLEST_PRETRAINED or facts.kept_at(half / stride) < KEPT_WHOLE:
        unshown["train.half_size"] = 0.0
    draft.decide("view", keys, reason, unshown)


def _choose_resolution(draft: Draft, stride: int) -> float:
    """Returns the zoom of the median case."""
    facts, native = draft.facts, max(draft.facts.shape)
    is_heavy = facts.is_volume and draft.size == "cpu"
    cells = facts.cells_for(_KEPT_IN_VOLUMES_ON_CPU if is_heavy else _KEPT_IN_CROPS[draft.size])
    longer = max(cells * stride, min(_SMALLEST_WORKING, native))
    # Only coarse logits are worth enlarging for.
    zoom = draft.fixed_or("plan.zoom", min(longer / native, max(stride / 2, 1)))
    keys: Changes = {}
    if facts.spacing:
        pixel = float(max(np.multiply(facts.shape, facts.spacing))) / native
        keys["plan.spacing"] = (float(f"{pixel / zoom:.4g}"),) * 2
        zoom = pixel / min(draft.fixed_or("plan.spacing", ()), default=pixel / zoom)
    kept = facts.kept_at(zoom * native / stride) if zoom < stride else 1
    reason = f"At {zoom:.0%} of the median case's, the truth keeps a Dice of {kept:.2f}."
    draft.decide("resolution", {"plan.zoom": round(float(zoom), 3), **keys}, reason)
    return zoom


def _crop_sides(draft: Draft, working: Float[np.ndarray, "2"]) -> tuple[int, ...]:
    """Several times the thickest class. A side can be told only from much of the slice."""
    if not draft.is_unet:
        return _rounded(np.minimum(working + 15, draft.settings.data.size))
    share = 1 if any(draft.facts.sided) else _THICKNESSES_A_CROP * draft.facts.thickness
    side = np.clip(share * working.max(), *_CROP_SIDES[draft.size])
    multiple = 8 if working.max() < 64 else 16 if side < 160 else 32
    return _rounded(np.minimum(working + multiple / 2 + 1, side), multiple)


def _rounded(sides: Float[np.ndarray, "2"], multiple: int = 32) -> tuple[int, ...]:
    return tuple(max(round(side / multiple), 1) * multiple for side in sides.tolist())


def choose_slices(draft: Draft) -> None:
    facts, plan = draft.facts, draft.settings.plan
    distance = facts.slice_distance * (plan.zoom if plan.crops else 1)
    context = int(np.clip(round(_CONTEXT_REACH / distance), 1, _CONTEXT_REACH))
    reason = f"Slices lie {distance:.1f} working pixels apart, and come with their neighbours."
    if earlier := draft.earlier_plan:
        context = earlier.input_shape[-1] // (len(plan.intensity) or 3) // 2
        reason = "As many as the weights to fine-tune take."
    keys = {"plan.axis": facts.axis, "plan.context": context}
    if facts.as_acquired:
        keys["plan.as_acquired"] = True
        reason += " The cases' thick slices lie along differing axes, so each keeps its own."
    draft.decide("slices", keys, reason)
