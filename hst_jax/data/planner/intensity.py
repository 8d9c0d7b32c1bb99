"""How values become the model's input: by one window for the set, or case by case."""

import math
from typing import Any

from hst_jax.config.plan import DEVIATIONS, STANDARD
from hst_jax.config.presets import Changes
from hst_jax.data.facts import Channel
from hst_jax.data.planner.draft import Draft

_EIGHT_BITS = (0, 255)


def choose_intensity(draft: Draft) -> None:
    facts, earlier = draft.facts, draft.earlier_plan
    rules, reasons = zip(*(_rule(draft, channel) for channel in facts.channels), strict=True)
    reason = " ".join(dict.fromkeys(reasons))
    if not facts.is_volume and len(rules) in (1, 3):  # grey or colour pictures
        needs_window = not (draft.settings.data.window or {STANDARD, _EIGHT_BITS} & set(rules))
        is_shown = not (earlier.intensity if earlier else draft.settings.plan.crops or needs_window)
        if len(set(rules)) > 1:  # colours share one rule
            rules, reason = (STANDARD,) * 3, "Each case is standardised."
        rules = rules[:1] * len(earlier.intensity if earlier else rules)
        if is_shown:
            rules, reason = (), "As a viewer shows them."
    keys: Changes = {"plan.intensity": rules}
    pairs = zip(facts.channels, rules, strict=False)
    reach = max((channel.reach for channel, rule in pairs if rule == STANDARD), default=0)
    if reach > DEVIATIONS:
        keys["plan.reach"] = float(math.ceil(reach))
        reason += f" The foreground reaches {reach:.0f} deviations above the mean."
    draft.decide("intensity", keys, reason)


def _rule(draft: Draft, channel: Channel) -> tuple[Any, str]:
    is_ct, given = channel.modality == "CT", draft.settings.data.window
    is_beside_ct = not is_ct and any(each.modality == "CT" for each in draft.facts.channels)
    if given and not (channel.is_8_bit or is_beside_ct):
        return given, "data.window holds for every case."
    # Slices of a CT lose their modality when they are saved as pictures.
    is_comparable = channel.is_calibrated and not (draft.facts.is_volume or channel.modality)
    if not (is_ct or is_comparable):
        return STANDARD, "Each case is standardised, as its values are its own."
    if channel.is_8_bit:
        return _EIGHT_BITS, "The 8-bit values agree between cases as they are."
    low, high = channel.window
    margin = max((high - low) / 4, channel.deviation / 8)
    window = tuple(float(f"{end:.6g}") for end in (low - margin, high + margin))
    subject = "CT gets" if is_ct else "Values agree between cases, so they get"
    return window, f"{subject} one window for the set, about the foreground's values."
