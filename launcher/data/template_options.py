"""The variables that a config or a row gives to the chat template."""

import inspect
import re
from functools import cached_property
from typing import Any

from launcher.data.cells import BadRow
from launcher.errors import InputError, did_you_mean


def is_switch(value: Any) -> bool:
    """As opposed to text or data for the prompt."""
    return len(value.split()) < 2 if isinstance(value, str) else isinstance(value, int | float)


class TemplateOptions:
    def __init__(self, tokenizer: Any, source: str, template_name: str) -> None:
        self._source, self._name = source, template_name
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        given = ("messages", "conversations", "raise_exception", "strftime_now")
        self._reserved = {*arguments, *given, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES}

    @cached_property
    def names(self) -> list[str]:
        """The variables that the template reads and that are free to be set."""
        return sorted(self._read - self._reserved)

    @cached_property
    def _read(self) -> set[str]:
        from jinja2 import Environment, meta

        # Jinja does not know transformers' own tag.
        source = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", self._source)
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        return meta.find_undeclared_variables(tree)

    def defaults(self, options: dict[str, Any]) -> str:
        """Jinja that sets the config's options unless a caller does, in training and in use."""
        if unknown := [name for name in options if name not in self.names]:
            raise InputError(*(f"data.template_options: {self._why_not(name)}" for name in unknown))
        return "".join(
            f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
            for name, value in options.items()
        )

    def of_row(self, options: dict[str, Any]) -> dict[str, Any]:
        """Those that the template reads. The others may only be switches of another template."""
        read = {}
        for name, value in options.items():
            if name in self.names or (name == "documents" and name in self._read):
                read[name] = value
                continue
            content = value and not is_switch(value)
            misspelt = did_you_mean(name, self.names) and value not in ("", [], {})
            if content or misspelt or name in self._reserved:
                raise BadRow(f"chat_template_kwargs: {self._why_not(name)}")
        return read

    def _why_not(self, name: str) -> str:
        if name in self._reserved - {"documents"} or name in self._read:
            return f'"{name}" is set by the launcher, and is not an option here. Remove it.'
        hint = (
            did_you_mean(name, self.names) or " Remove it, or set data.template to one that does."
        )
        return f'{self._name} never reads "{name}".{hint}'
