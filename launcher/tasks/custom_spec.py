"""The description of a user's task. Their file may import torch, so it is imported late."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from launcher import secrets
from launcher.config.fields import Conflict, Reference
from launcher.config.task import TaskSpec

if TYPE_CHECKING:
    from launcher.config.schema import Config


class CustomSpec(TaskSpec):
    type: Reference

    row_format = "launcher.tasks.custom_rows"
    encoder = "launcher.tasks.custom_rows:CustomEncoder"
    implementation = "launcher.tasks.custom:build"
    refused_data_keys: ClassVar[Mapping[str, str]] = {
        "columns": "Its `encode` gets the rows with their own names.",
        "template": "Its `encode` decides how a row is written.",
        "system_prompt": "Its `encode` decides how a row is written.",
        "template_options": "Its `encode` decides how a row is written.",
    }
    is_custom = True

    @property
    def references(self) -> dict[str, str]:
        return {"task.type": self.type}

    def measured(self, config: "Config") -> Mapping[str, bool]:
        from launcher.tasks.custom_code import UserTask

        return UserTask.of(config).metrics

    def parse_row(self, config: "Config", file: Any, value: Any, ledger: Any) -> Any:
        from launcher.tasks import custom_rows

        return custom_rows.parse(config, value, ledger)

    def cache_key(self, config: "Config", model: Any, data: Any) -> list[Any]:
        return [config.plugins["task.type"].digest, self.model_dump(mode="json", exclude={"type"})]

    def conflicts(self, config: "Config") -> Iterator[Conflict]:
        for name, value in (self.model_extra or {}).items():
            if secrets.TOKEN.search(str(value)):
                yield (f"task.{name}",), secrets.READ_IT_INSTEAD

    def try_user_code(self, config: "Config", model: Any, data: Any, vocabulary: int) -> None:
        from launcher.tasks.custom import try_out

        try_out(config, model, data)


SPEC = CustomSpec
