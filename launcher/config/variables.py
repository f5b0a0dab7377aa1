"""Variables whose values a run does not store, but finds again in the file that gave them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher import secrets
from launcher.config.layers import Layers
from launcher.config.locations import absolute
from launcher.errors import InputError

SECTIONS = ("slurm", "slurm.side_jobs", "merge.slurm")


def trace(layers: Layers) -> None:
    """Give null variables the values that `env_from` leads to, and note there the others' files."""
    for section in SECTIONS:
        resources = mapping_at(layers.values, section)
        env, files = mapping_at(resources, "env"), resources.get("env_from", {})
        if not isinstance(files, dict):
            continue
        for name, value in env.items():
            file = layers.origin(f"{section}.env.{name}").file
            if file and value is None:
                if isinstance(noted := files.get(name), str):
                    with suppress(
                        InputError, OSError, ValueError
                    ):  # `check` warns of what is unset
                        path = absolute(noted, layers.origin(f"{section}.env_from.{name}").folder)
                        files[name] = str(path)
                        env[name] = _value_in(path, section, name)
            elif file and isinstance(value, str) and not secrets.is_setting(name, value):
                files[name] = str(file)
            else:
                files.pop(name, None)
        if files:
            resources["env_from"] = files


def mapping_at(values: Any, key: str) -> dict[str, Any]:
    """The mapping under a dotted key of values that are not validated yet, or an empty one."""
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}


def _value_in(path: Path, section: str, name: str) -> str | None:
    values = Layers.read(path, ()).values if path.is_file() else {}
    value = mapping_at(values, f"{section}.env").get(name)
    return value if isinstance(value, str) else None
