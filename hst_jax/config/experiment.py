"""How a config file and its presets become a locked config."""

from collections.abc import Collection

from ml_collections import ConfigDict

from hst_jax.config.hardware import by_hardware, pod_changes
from hst_jax.config.overrides import apply_changes
from hst_jax.config.presets import ABLATIONS, ABLATIONS_OF, MODELS, SPLITS, Changes
from hst_jax.config.settings import Settings, flatten
from hst_jax.config.sizes import SIZES, size_changes
from hst_jax.errors import UserError, unknown_name


def experiment(name: str, presets: str, model: str, changes: Changes, size: str = "") -> ConfigDict:
    """Apply in order: the model, the experiment's own changes, ablations, the size, the split.

    `model` and `size` serve where `presets` names none. A size of "auto" follows the hardware.
    """
    chosen = {preset.strip() for preset in presets.split(",")} - {""}
    known = [*MODELS, *ABLATIONS, *SIZES, *SPLITS]
    if unknown := sorted(chosen.difference(known)):
        raise unknown_name("preset", unknown[0], known)
    model = _one_of(MODELS, chosen, "model") or model
    size = _one_of(SIZES, chosen, "size") or size

    recipe = dict(MODELS[model])
    config = ConfigDict(Settings().to_dict() | {"model": recipe.pop("model")}).lock()
    config.name, config.basis = name, (model, size)
    config.presets = tuple(preset for preset in known if preset in chosen)
    apply_changes(config, recipe | changes)
    apply_changes(config, _ablation_changes(chosen, model))
    if size == "auto":
        unsized = flatten(config.to_dict())
        on_cpu, on_gpu = (unsized | size_changes(each, model) for each in ("cpu", "gpu"))
        apply_changes(config, by_hardware(on_cpu, on_gpu))
    elif size:
        apply_changes(
            config, pod_changes(config.train) if size == "pod" else size_changes(size, model)
        )
    for split in chosen.intersection(SPLITS):
        apply_changes(config, SPLITS[split])
    return config


def chosen_keys(settings: Settings) -> list[str]:
    """The keys that a config file or its user set: those that differ from the presets alone."""
    if not settings.basis:
        return list(settings.flat())
    model, size = settings.basis
    plain = experiment(settings.name, ",".join(settings.presets), model, {}, size)
    preset = Settings.from_dict(plain.to_dict()).flat()
    return [key for key, value in settings.flat().items() if preset.get(key) != value]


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
