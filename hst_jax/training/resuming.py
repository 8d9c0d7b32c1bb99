"""Which settings a folder that holds a run goes on with."""

from collections.abc import Collection

from hst_jax.config.data import LOCATION_KEYS
from hst_jax.config.overrides import as_arguments
from hst_jax.config.settings import Settings
from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.runs.folder import Run

# These say only how or where a run executes, or what it is called.
_FREE_SECTIONS = ("compute", "checkpoint", "log", "name", "presets", "basis", "reasons")
# train.steps is stored resolved, and so speaks for the epochs.
_FREE_KEYS = (*(f"data.{key}" for key in LOCATION_KEYS), "train.epochs")
_INTERVAL_KEYS = ("checkpoint.every_steps", "log.every_steps")
_PATH_KEYS = ("init_from", "model.pretrained")
_LENGTH_KEYS = {"train.steps", "train.epochs"}
_SET_BY_PRESETS = ("model.", "train.", "augment.", "plan.", "data.size")


def settings_to_resume(
    run: Run,
    wanted: Settings,
    chosen: Collection[str],
    still_open: Collection[str],
    from_folder: bool,
) -> Settings:
    """The run's own settings, with how it executes and any greater length from `wanted`.

    `chosen` has the keys that the user set, as against presets and the plan. Unless `wanted` is
    `from_folder`, a length that the run had before stands for its present one.
    """
    stored = run.settings()
    is_same_command = (wanted.name, wanted.presets) == (stored.name, stored.presets)
    if is_same_command and stored.basis in ((), wanted.basis):
        wanted = _with_own_values(run, wanted, chosen)
    own = {key: stored.flat()[key] for key in _INTERVAL_KEYS if key in still_open}
    wanted = _with_length(run, wanted.with_keys(own | {"reasons": stored.reasons}))
    if not from_folder and wanted.train.steps in run.command().get("earlier_steps", ()):
        wanted = wanted.with_keys({"train.steps": stored.train.steps})
    check_same_settings(run, wanted, may_extend=bool(_LENGTH_KEYS & set(chosen)))
    return wanted


def _with_own_values(run: Run, wanted: Settings, chosen: Collection[str]) -> Settings:
    """Where no user set a key, then or now, it was planned or timed, or its preset has changed."""
    stored = run.settings()
    there, chosen_then = stored.flat(), run.command().get("chosen")
    if chosen_then is None:  # a run that is older than this record
        chosen_then = [key for key in there if not key.startswith(_SET_BY_PRESETS)]
    by_user = {*chosen, *chosen_then}
    if by_user & _LENGTH_KEYS:
        by_user |= _LENGTH_KEYS
    unset = [key for key in differing_keys(stored, wanted) if key not in by_user]
    kept = {key: there[key] for key in unset if key in there}

    shown = {k: kept[k] for k in differing_keys(stored, _with_length(run, wanted)) if k in kept}
    if shown and not (stored.reasons or stored.train.minutes):
        say(f"This run keeps its own values, where the presets give others: {as_arguments(shown)}")
    if any(key.startswith("model.") for key in unset):  # another model has other keys
        typed = {key: x for key, x in wanted.model.items() if f"model.{key}" in chosen}
        wanted = wanted.with_keys({"model": stored.model | typed})
    return wanted.with_keys(kept)


def check_same_settings(run: Run, wanted: Settings, may_extend: bool) -> None:
    stored = run.settings()
    changed = differing_keys(stored, wanted)
    if may_extend and "train.steps" in changed:
        # An extension may be corrected, down to the steps that have been taken.
        first_length = run.command().get("earlier_steps", [stored.train.steps])[0]
        taken = max((row["step"] for row in run.history()), default=0)
        if wanted.train.steps > max(first_length, taken):
            changed.remove("train.steps")
    if changed:
        there, here = stored.flat(), wanted.flat()
        changed = ["model.name"] if "model.name" in changed else changed
        refuse(run, [f"{k} is {there.get(k)!r} there and {here.get(k)!r} here" for k in changed])


def refuse(run: Run, differences: list[str]) -> None:
    listed = "".join(f"\n  {difference}" for difference in sorted(differences))
    raise UserError(
        f"{run.path} holds another run:{listed}\nGive another --workdir, or go on with that run, "
        f"as it was set up:\n  {run.resume_command()}"
    )


def differing_keys(stored: Settings, wanted: Settings) -> list[str]:
    """Those that make it another run."""
    there, here = stored.flat(), wanted.flat()

    def differs(key: str) -> bool:
        if key in _PATH_KEYS:  # files may move
            return bool(there.get(key)) != bool(here.get(key))
        return there.get(key) != here.get(key)

    keys = sorted(there.keys() | here.keys())
    free = [key for key in keys if key.partition(".")[0] in _FREE_SECTIONS or key in _FREE_KEYS]
    return [key for key in keys if key not in free and differs(key)]


def _with_length(run: Run, settings: Settings) -> Settings:
    return settings.with_keys({"train.steps": settings.train.length(len(run.splits()["train"]))})
