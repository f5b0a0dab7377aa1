"""The tokenizer of a run, and the tokens that it has beyond the base's."""

from typing import Any

from launcher import imports
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.plan import PinnedData, PinnedModel


def load_tokenizer(config: Config, model: PinnedModel, data: PinnedData) -> Any:
    with imports.quickly():
        from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            data.tokenizer or model.path,
            local_files_only=True,
            trust_remote_code=config.model.trust_remote_code,
        )
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        raise InputError(
            f"model.name: cannot load the tokenizer of {model.name}: {error}"
        ) from None
    if not tokenizer.encode("a b", add_special_tokens=False):
        raise InputError(f"model.name: {model.name} has no tokenizer files. Save them beside it.")
    if not all(map(str.strip, config.model.new_tokens)):
        raise InputError("model.new_tokens: a token cannot be empty.")
    # Adding a token again would reset how it treats the spaces around it.
    missing = [t for t in config.model.new_tokens if t not in tokenizer.added_tokens_encoder]
    tokenizer.add_tokens(missing, special_tokens=True)
    return tokenizer


def new_token_ids(
    tokenizer: Any, config: Config, model: PinnedModel, data: PinnedData
) -> list[int]:
    """The tokens whose rows are trained."""
    return tokenizer.convert_tokens_to_ids(list(dict.fromkeys(config.model.new_tokens)))
