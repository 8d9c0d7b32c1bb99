"""What the masks' values mean, checked against their pixels. Training and scoring both ask here."""

import collections
import dataclasses
import statistics
from collections.abc import Mapping

from hst_jax.config.data import DataSettings
from hst_jax.data.audit.background import settle_background
from hst_jax.data.audit.class_inference import choose_classes, is_binary, with_names
from hst_jax.data.audit.questions import classes_option, question
from hst_jax.data.class_map import ClassMap
from hst_jax.errors import UserError
from hst_jax.io.mask_values import MaskSummary, code_of

_NEARLY_ALL = 0.8  # Annotators delete an object here, and draw one in two parts there.
_MANY_VALUES = 8


def settle_classes(
    masks: Mapping[str, MaskSummary],
    settings: DataSettings,
    model_classes: ClassMap | None = None,
    *,
    ask: bool = True,
) -> ClassMap:
    """One mapping for the named masks, or a UserError with the options that would settle it.

    Args:
        masks: each file's summary, by its path.
        settings: its `classes`, if set, are the user's answer and are not doubted.
        model_classes: the mapping of the model that these masks are to score.
        ask: False takes the values' word where the pixels only raise a doubt.
    """
    classes = _by_values(masks, settings, model_classes)
    if settings.classes:
        return classes
    ignored = {code_of(value) for value in classes.ignore}
    masks = {name: mask.without(ignored) for name, mask in masks.items()}
    settled = settle_background(masks, classes, ask)
    if settled != classes:
        names = classes.names if model_classes else settings.class_names
        classes = with_names(dataclasses.replace(settled, ignore=classes.ignore), names)
    if ask and not model_classes and classes.count > 2:
        _check_instances(masks, classes)
    return classes


def _by_values(
    masks: Mapping[str, MaskSummary], settings: DataSettings, model: ClassMap | None
) -> ClassMap:
    if model is None:
        return choose_classes(masks, settings)
    ignore = tuple(dict.fromkeys(model.ignore + settings.ignore))
    if settings.classes:
        classes = choose_classes(masks, settings)
        if classes.count != model.count:
            raise UserError(
                f"The model has {model.count} classes ({model.describe()}), but the masks are read "
                f"as {classes.count} ({classes.describe()}). List as many in --classes."
            )
        ignore = tuple(value for value in ignore if value not in classes.values)
        names = settings.class_names or model.names
        return with_names(dataclasses.replace(classes, ignore=ignore), names)
    if model.rule == "binary" and not ignore:
        values = {code for mask in masks.values() for code in mask.values}
        if len(values) > 2 and not is_binary(masks):
            example = max(masks, key=lambda name: len(masks[name].values))
            raise question(
                f"The model has one foreground class, but the masks, such as {example}, seem to "
                "hold several. Save them with one value for the foreground.",
                {
                    "If all but 0 is that class": classes_option("nonzero") * (0 in values),
                    "If 255 marks pixels to leave out": "--config.data.ignore=255"
                    * (values == {0, 1, 255}),
                },
            )
        return with_names(
            choose_classes(masks, DataSettings()), settings.class_names or model.names
        )
    return with_names(dataclasses.replace(model, ignore=ignore), settings.class_names)


def _check_instances(masks: Mapping[str, MaskSummary], classes: ClassMap) -> None:
    """Ask where each value is one region, and the values count the regions."""
    codes = [code_of(value) for value in classes.colours or classes.values]
    label_of = {code: label for label, code in enumerate(codes)}
    present = {
        name: {
            label_of[code]: count
            for code, count in zip(mask.values, mask.counts, strict=True)
            if label_of.get(code)
        }
        for name, mask in masks.items()
    }
    several = [masks[name] for name, labels in present.items() if len(labels) > 1]
    if not several or statistics.fmean(mask.single_regions for mask in several) < _NEARLY_ALL:
        return
    are_apart = statistics.fmean(not mask.regions_touch for mask in several) >= _NEARLY_ALL
    if _are_counted([labels for labels in present.values() if labels], len(codes) - 1, are_apart):
        example = max(present, key=lambda name: len(present[name]))
        raise question(
            f"The masks hold {len(codes) - 1} values besides the background, which seem to number "
            f"objects, not classes: each is one region (see {example}).",
            {
                "If the objects are of one class": "" if codes[0] else classes_option("nonzero"),
                "If each value is a class": classes_option(codes),
            },
        )


def _are_counted(present: list[dict[int, int]], count: int, are_apart: bool) -> bool:
    """Whether labels start again from 1 in each mask, or run on from one mask to the next.

    `present` holds each mask's labels with their areas.
    """
    uses = collections.Counter(label for labels in present for label in labels)
    if count > _MANY_VALUES and len(present) > 2 and statistics.median(uses.values()) == 1:
        return True
    # Any class may be absent from a mask, but of numbered objects only the last ones are.
    fewer = [labels for labels in present if len(labels) < count]
    if len(fewer) < max(2, len(present) / 4):
        return False
    if statistics.fmean(max(labels) == len(labels) for labels in fewer) < _NEARLY_ALL:
        return False
    # Classes can come in order too. But an organ and its tumour touch, and one class that is often
    # absent has a size of its own: so the fewer ways to stop short, the more else it takes.
    ways = len(set(map(len, fewer)))
    gaps = [areas[1] - areas[count] for areas in present if len(areas) == count]
    are_alike = min(gaps, default=0) < 0 < max(gaps, default=0)
    return ways > 2 or (are_apart and (ways == 2 or are_alike))
