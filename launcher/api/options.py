"""Options that a section of settings checks."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from launcher.errors import InputError

Options = TypeVar("Options", bound=BaseModel)


def validated(kind: type[Options], given: dict[str, Any]) -> Options:
    """Those that are None have their defaults."""
    try:
        return kind.model_validate({key: one for key, one in given.items() if one is not None})
    except ValidationError as error:
        raise InputError(*map(_problem, error.errors())) from None


def _problem(error: Any) -> str:
    text = error["msg"].removeprefix("Value error, ").removesuffix(".") + "."
    if not error["loc"]:
        return str(text)
    return f"--{str(error['loc'][0]).replace('_', '-')} {error['input']}: {text}"
