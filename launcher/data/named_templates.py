"""The chat templates that `data.template` knows by name, fitted to a tokenizer."""

from importlib import resources
from typing import Any

from launcher.errors import InputError

_ENDS = {
    "chatml": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "phi3": "<|end|>",
    "phi4": "<|im_end|>",
}
"""The token that ends a turn, where that is not EOS. It is a string of its own in the Jinja."""


def shipped(name: str) -> str:
    """A file in jinja/."""
    return (resources.files(__package__) / "jinja" / f"{name}.jinja").read_text(encoding="utf-8")


def fitted(name: str, text: str, tokenizer: Any, bos: str) -> tuple[str, list[str]]:
    """The template's text for this tokenizer, and what the plan says of the change.

    A model cannot stop at an end of turn that it must spell in several tokens. Its EOS is one that
    it knows, and unlike a new token it leaves the vocabulary as servers expect it.
    """
    text = "{{- bos_token -}}" * bool(bos and "bos_token" not in text) + text
    end, eos = _ENDS.get(name), tokenizer.eos_token
    if end in tokenizer.added_tokens_encoder:
        return text, []
    if not eos:
        raise InputError(
            f"data.template: {name} ends a turn with {end or 'EOS'}, and the tokenizer has "
            + (f"neither that nor an EOS. List {end} in model.new_tokens." if end else "none.")
        )
    if not end:
        return text, []
    return text.replace(repr(end), repr(eos)), [
        f"The tokenizer has no {end}, so turns end with its EOS, {eos}. To add the token and "
        "train it instead, list it in model.new_tokens."
    ]
