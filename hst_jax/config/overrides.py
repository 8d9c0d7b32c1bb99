"""Setting keys by dotted name, from presets and from `--config.KEY=VALUE`."""

import contextlib
import dataclasses
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict, FieldReference

from hst_jax.config.data import DataSettings
from hst_jax.config.hardware import open_keys
from hst_jax.config.models import UNetOptions
from hst_jax.errors import UserError, unknown_name

_PREFIX = "--config."
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def apply_changes(config: ConfigDict, changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        _type_of(config, key)
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = value


def apply_overrides(config: ConfigDict, arguments: Sequence[str]) -> None:
    """Apply `--config.KEY=VALUE` or `--config.KEY VALUE`, reading each value as its key's type."""
    texts = _split_arguments(arguments)
    # The plan may choose the U-Net, and print its keys.
    for key, default in dataclasses.asdict(UNetOptions()).items():
        is_new = f"model.{key}" in texts and f"model.{key}" not in _types(config)
        if is_new and "model.name" in open_keys(config):
            with config.model.unlocked():
                config.model[key] = default
    typed = {key: _parse(key, text, _type_of(config, key)) for key, text in texts.items()}
    apply_changes(config, typed)
    # A preset's step count would otherwise silently win over the epochs that the user typed.
    if "train.epochs" in texts and "train.steps" not in texts:
        config.train.steps = 0


def as_arguments(values: Mapping[str, Any]) -> str:
    """What to type in a shell to set these keys."""
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in values.items()
    }
    return " ".join(f"{_PREFIX}{key}={shlex.quote(text)}" for key, text in texts.items())


def data_settings(overrides: Sequence[str], **fixed: Any) -> DataSettings:
    """The `data.*` keys alone, for commands that need no model."""
    config = ConfigDict({"data": dataclasses.asdict(DataSettings()) | fixed})
    apply_overrides(config, overrides)
    return DataSettings(**config.data.to_dict())


def _split_arguments(arguments: Sequence[str]) -> dict[str, str]:
    texts = {}
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith(_PREFIX):
            raise UserError(f"Unknown argument '{argument}'. Set keys as --config.KEY=VALUE.")
        key, equals, text = argument.removeprefix(_PREFIX).partition("=")
        if not equals:
            if not remaining or remaining[0].startswith("--"):
                raise UserError(f"{argument} needs a value: {argument}=VALUE.")
            text = remaining.pop(0)
        texts[key] = text
    return texts


def _type_of(config: ConfigDict, key: str) -> type:
    """No value is read, since some would ask the hardware."""
    types = _types(config)
    if key not in types:
        section = key.partition(".")[0] + "."
        raise unknown_name("key", key, [k for k in types if k.startswith(section)] or types)
    return types[key]


def _types(config: ConfigDict, prefix: str = "") -> dict[str, type]:
    types: dict[str, type] = {}
    for key, field in config.items(preserve_field_references=True):
        if isinstance(field, ConfigDict):
            types |= _types(field, f"{prefix}{key}.")
        else:
            types[prefix + key] = (
                field.get_type() if isinstance(field, FieldReference) else type(field)
            )
    return types


def _parse(key: str, text: str, kind: type) -> Any:
    if kind is tuple:
        return _parse_list(text)
    try:
        return _TRUTH[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"{key} must be {wanted}, not '{text}'.") from None


def _parse_list(text: str) -> tuple[Any, ...]:
    """Items between commas, in brackets or not. An item is a number, a word or a bracketed list."""
    text = text.strip()
    if text[:1] + text[-1:] in ("()", "[]") and not re.match(r".[^(\[]*[)\]]\s*,", text):
        text = text[1:-1]
    items = re.findall(r"\([^)]*\)|\[[^\]]*\]|[^,\s][^,]*", text)
    return tuple(_parse_item(item.strip()) for item in items)


def _parse_item(text: str) -> Any:
    if text[0] + text[-1] in ("()", "[]"):
        return _parse_list(text)
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return text.strip("'\"")
