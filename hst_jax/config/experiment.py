"""How a config file and its presets become a locked config."""

from collections.abc import Collection

from ml_collections import ConfigDict

from hst_jax.config.hardware import left_open, open_keys, pod_changes
from hst_jax.config.overrides import apply_changes
from hst_jax.config.presets import ABLATIONS, ABLATIONS_OF, MODELS, SPLITS, Changes
from hst_jax.config.settings import Settings, flatten
from hst_jax.config.sizes import SIZES, size_changes
from hst_jax.errors import UserError, unknown_name

PLANNED = ("model.", "plan.", "augment.", "train.", "data.size", "checkpoint.every", "log.every")


def experiment(name: str, presets: str, model: str, changes: Changes, size: str = "") -> ConfigDict:
    """Apply in order: the model, the experiment's own changes, ablations, the size, the split.

    `model` and `size` serve where `presets` names none. A size of "auto" follows the hardware, and
    leaves to the plan what `changes`, an ablation and the sizes `tiny` and `pod` do not set.
    """
    chosen = {preset.strip() for preset in presets.split(",")} - {""}
    known = [*MODELS, *ABLATIONS, *SIZES, *SPLITS]
    if unknown := sorted(chosen.difference(known)):
        raise unknown_name("preset", unknown[0], known)
    model = _one_of(MODELS, chosen, "model") or model
    is_planned, size = size == "auto", _one_of(SIZES, chosen, "size") or size

    recipe = dict(MODELS[model])
    config = ConfigDict(Settings().to_dict() | {"model": recipe.pop("model")}).lock()
    config.name, config.basis = name, (model, size)
    config.presets = tuple(preset for preset in known if preset in chosen)
    fixed = changes | _ablation_changes(chosen, model)
    apply_changes(config, recipe | fixed)
    if size == "pod":
        fixed |= pod_changes(config.train)
    elif size == "tiny" or (size and not is_planned):
        fixed |= size_changes(size, model)
    if is_planned:
        unsized = flatten(config.to_dict())
        planned = [key for key in unsized if key.startswith(PLANNED) and key not in fixed]
        sizes = {"auto": ("cpu", "gpu"), "cpu": ("cpu",) * 2, "gpu": ("gpu",) * 2}.get(size)
        sized = [unsized | size_changes(each, model) for each in sizes] if sizes else [unsized] * 2
        fixed |= left_open(*({key: values[key] for key in planned} for values in sized))
    apply_changes(config, fixed)
    for split in chosen.intersection(SPLITS):
        apply_changes(config, SPLITS[split])
    return config


def preset_keys(model: str, size: str) -> Changes:
    """A model's section, as one value, and its recipe."""
    settings = Settings.from_dict(experiment("", "", model, {}, size).to_dict())
    sections = ("train.", "augment.", "data.size")
    recipe = {key: x for key, x in settings.flat().items() if key.startswith(sections)}
    return {"model": settings.model, **recipe}


def chosen_keys(settings: Settings, still_open: Collection[str] = ()) -> list[str]:
    """The keys that a config file or its user set: those that differ from the presets alone."""
    if not settings.basis:
        return list(settings.flat())
    model, size = settings.basis
    plain = experiment(
        settings.name, ",".join(settings.presets), model, {}, "auto" if still_open else size
    )
    preset, closed = Settings.from_dict(plain.to_dict()).flat(), open_keys(plain) - set(still_open)
    return [key for key, x in settings.flat().items() if preset.get(key) != x or key in closed]


def _one_of(kind: Collection[str], chosen: set[str], noun: str) -> str:
    found = sorted(chosen.intersection(kind))
    if len(found) > 1:
        raise UserError(f"The presets {' and '.join(found)} each choose the {noun}. Keep one.")
    return found[0] if found else ""


def _ablation_changes(chosen: set[str], model: str) -> Changes:
    fitting = ABLATIONS_OF.get(model, ())
    changes: Changes = {}
    for name in sorted(chosen.intersection(ABLATIONS)):
        if name not in fitting:
            raise UserError(
                f"The ablation '{name}' does not fit the model '{model}', "
                f"whose ablations are: {', '.join(fitting) or 'none'}."
            )
        if clash := changes.keys() & ABLATIONS[name]:
            raise UserError(f"'{name}' and another ablation both set {min(clash)}. Keep one.")
        changes |= ABLATIONS[name]
    return changes
