"""What the checks of several runs find out only once."""

import json
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pydantic_core import to_jsonable_python

from launcher.config.schema import Config
from launcher.errors import InputError

Answer = TypeVar("Answer")


class Shared:
    def __init__(self) -> None:
        self._answers: dict[str, Any] = {}

    def once(self, what: str, given: object, find: Callable[[], Answer]) -> Answer:
        """`given` is all that the answer, or its refusal, depends on. Callers must not edit it."""
        key = json.dumps([what, to_jsonable_python(given)])
        if key not in self._answers:
            try:
                self._answers[key] = find()
            except InputError as error:
                self._answers[key] = error
        if isinstance(answer := self._answers[key], InputError):
            raise InputError(*answer.problems)
        return cast(Answer, answer)


def inputs(config: Config) -> object:
    """What decides how the model's files and the rows are read."""
    own = config.model_dump(mode="json", include={"model", "task", "data"})
    own["federated"] = bool(config.federated)
    return own, config.adapter.init_from, config.full, config.train.batch_size > 1


def shape(config: Config) -> object:
    """What decides which modules the adapted model has. LoRA's alpha only scales them."""
    own = config.model_dump(mode="json", include={"model", "task", "adapter"})
    if not config.federated:
        own["adapter"].pop("lora_alpha", None)
    return own


def site(config: Config) -> object:
    """What decides the jobs and their devices."""
    return config.model_dump(
        mode="json", include={"slurm", "engine", "merge", "evaluate", "export"}
    )
