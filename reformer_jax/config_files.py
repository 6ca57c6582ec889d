"""Config files: finding them, running them, and applying overrides."""

import ast
import dataclasses
import inspect
import json
import os
import runpy
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from reformer_jax.config import DEFAULTS, Config, code_in, flatten, from_dict, to_dict, unknown_key
from reformer_jax.errors import UserError

UsersCode = Callable[..., Any] | str | os.PathLike[str] | Iterable[Any]  # Classes, functions or their files.
_PACKAGE = Path(__file__).parent
# A wheel carries the configs inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(source: str = "joint", overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Reads a config, such as "joint:small", "mine.py:paper" or a run's config.json, and sets dotted keys in it."""
    name, colon, preset = source.rpartition(":")
    if not colon or preset.endswith((".py", ".json")):
        name, preset = source, ""
    path = _find(os.path.expanduser(name))
    config = _from_json(path) if path.suffix == ".json" else _from_python(path, preset)
    _override(config, overrides or {})
    return config


def _from_json(path: Path) -> ConfigDict:
    try:
        settings = flatten(json.loads(path.read_bytes()))
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path} holds no JSON object ({error}). Name the config.json of a run.") from None
    return preset_config("stored", {"stored": [settings]})


def _from_python(path: Path, preset: str) -> ConfigDict:
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise UserError(f"{path} has no get_config(preset) function. configs/joint.py is an example.")
    config = get_config(preset) if preset else get_config()
    defaults = [parameter.default for parameter in inspect.signature(get_config).parameters.values()]
    config.name = "-".join(map(str, [path.stem, *([preset] if preset else defaults[:1])]))
    return config


def preset_config(preset: str, presets: Mapping[str, Sequence[Mapping[str, Any]]]) -> ConfigDict:
    """The schema's defaults under one preset's layers of dotted settings. Config files end with this."""
    if preset not in presets:
        raise UserError(f"There is no preset {preset!r}. Use one of: {', '.join(presets)}.")
    config = ConfigDict(to_dict(Config()), type_safe=False).lock()
    for settings in presets[preset]:
        _override(config, settings)
    return config


def to_schema(config: ConfigDict | Config | str) -> Config:
    """Checks a config, or the name of one, against the schema."""
    if isinstance(config, Config):
        return config
    checked = from_dict(Config, (load_config(config) if isinstance(config, str) else config).to_dict())
    sections = {f"{name}.": value for name, value in vars(checked).items() if dataclasses.is_dataclass(value)}
    for prefix, section in {"": checked, **sections}.items():
        for key, code in code_in(section).items():
            if isinstance(code, str):
                raise UserError(
                    f"{prefix}{key} is only the name {code!r}, as a flag or a config.json gives it. Use the Python "
                    "config file that sets this key to the class or function itself."
                )
    classes = code_in(checked.model)
    for key, code in classes.items():
        if not isinstance(code, type) or named_code(classes.values())[code.__name__] is not code:
            raise UserError(
                f"model.{key} = {code!r} is stored by its name, so it must be a class with a name of its own. "
                "For a setting of yours, subclass it, with the setting as a class attribute."
            )
    return checked


def named_code(code: UsersCode) -> dict[str, Any]:
    """By name, the classes and functions given, and all that the Python files given define. Those files are run."""
    named: dict[str, Any] = {}
    for part in [code] if isinstance(code, str | os.PathLike) or callable(code) else code:
        if callable(part) and hasattr(part, "__name__"):
            named[part.__name__] = part
        elif isinstance(part, str | os.PathLike) and (path := Path(part).expanduser()).is_file():
            named |= runpy.run_path(str(path))
        else:
            raise UserError(f"{part} is no class and no file. Name the Python file with the model's classes.")
    return named


def parse_value(key: str, text: str) -> Any:
    """The value that `text` stands for under `key`. The schema refuses one of the wrong type later."""
    if isinstance(DEFAULTS.get(key), str):
        return text
    try:
        return ast.literal_eval(text.capitalize())
    except (ValueError, SyntaxError):
        return text


def _override(config: ConfigDict, settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if key not in DEFAULTS:
            raise unknown_key(key)
        group, _, name = key.rpartition(".")
        section = config[group] if group else config
        section[name] = os.fspath(value) if isinstance(value, os.PathLike) else value


def _find(name: str) -> Path:
    shipped = {path.stem: path for path in sorted(_SHIPPED.glob("*.py"))}
    if Path(name).is_file():
        return Path(name)
    stem = name.removeprefix("configs/").removesuffix(".py")
    if stem not in shipped:
        raise UserError(f"There is no config {name}. Give a file's path, or one of: {', '.join(shipped)}.")
    return shipped[stem]
