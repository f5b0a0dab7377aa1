"""The merged folder's tokenizer must load, and each of its tokens must have a trained row."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peft.tuners.trainable_tokens import TrainableTokensLayer
from transformers import AutoTokenizer

from launcher.errors import InputError
from launcher.merging import known
from launcher.merging.inputs import MergeJob, some
from launcher.merging.placement import Placement
from launcher.merging.skeleton import trained_tokens

_SAVE_AGAIN = "Save the adapter again from the trained model, with save_embedding_layers=True"


def checked_tokenizer(job: MergeJob, placement: Placement, folder: Path) -> Any:
    """Nothing if neither the base nor an adapter has one."""
    tokenizer = _load(job, folder)
    rows = _rows(placement)
    vocabulary = tokenizer.get_vocab() if tokenizer is not None else {}
    tokens = {number: token for token, number in vocabulary.items()}
    resized = "vocab_size" in placement.sizes
    base_rows = placement.config.get_text_config().vocab_size if resized else rows
    if base_rows and max(tokens, default=0) >= base_rows:
        # Some released tokenizers have tokens that their own model never had rows for.
        for token, number in _vocabulary_of_base(job).items():
            if number >= base_rows and tokens.get(number) == token:
                del tokens[number]
    if rows and (homeless := [repr(tokens[n]) for n in sorted(tokens) if n >= rows]):
        raise InputError(
            f"The tokenizer has {max(tokens) + 1} tokens, but the model only {rows} rows, so it "
            f"would fail on {some(homeless)}. {_SAVE_AGAIN}; or put the tokenizer that it was "
            "trained with beside it."
        )
    trained = {token for adapter in job.adapters for token in trained_tokens(adapter)}
    for name, unsaved in _unsaved_rows(job, placement):
        used = unsaved if tokenizer is None else unsaved & (tokens.keys() | trained)
        if used:
            names = [repr(tokens[n]) if n in tokens else f"token {n}" for n in sorted(used)]
            raise InputError(
                f"Neither the base nor the adapter holds the rows of {name} for {some(names)}, "
                f"so the merge would have to invent them. {_SAVE_AGAIN}."
            )
    return tokenizer


def _load(job: MergeJob, folder: Path) -> Any:
    files = job.copies
    own = next(
        (name for name in ("tokenizer_config.json", *sorted(known.VOCABULARIES)) if name in files),
        None,
    )
    if not own:
        return None
    whose = f"The tokenizer of {files[own].parent}"
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=job.trust_remote_code)
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        if "trust_remote_code" in str(error) and not job.trust_remote_code:
            raise InputError(
                f"{whose} brings its own code. Allow that with --trust-remote-code."
            ) from None
        cause = str(error).replace(str(folder), str(job.output)).strip().rstrip(".")
        raise InputError(
            f"{whose} does not load from the merged folder: {type(error).__name__}: {cause}. "
            "Save it there again with save_pretrained, or install what it needs."
        ) from None
    # Without its vocabulary it loads all the same, and knows only its special tokens.
    wanted = set(tokenizer.vocab_files_names.values()) - {"tokenizer_config.json"}
    if wanted and files.keys().isdisjoint(wanted | known.VOCABULARIES):
        raise InputError(
            f"{whose} lacks its vocabulary: {some(sorted(wanted))}. Save it there again with "
            "save_pretrained."
        )
    return tokenizer


def _vocabulary_of_base(job: MergeJob) -> dict[str, int]:
    try:
        base = AutoTokenizer.from_pretrained(job.base.path, trust_remote_code=job.trust_remote_code)
    except Exception:  # Then it excuses nothing.
        return {}
    return dict(base.get_vocab())


def _rows(placement: Placement) -> int:
    """0 for a model without text. A few embeddings have more rows than the config says."""
    model = placement.base.model
    stated: int = getattr(model.config.get_text_config(), "vocab_size", None) or 0
    if stated and model.main_input_name == "input_ids":
        return max(stated, len(model.get_input_embeddings().weight))
    return stated


def _unsaved_rows(job: MergeJob, placement: Placement) -> Iterator[tuple[str, set[int]]]:
    """Of each matrix that has grown. A head's bias gets the mean, as it does in training."""
    base = placement.base
    for name, shape in base.shapes.items():
        source = base.source(name)
        if source and len(shape) == 2 and not base.holds(name) and not placement.is_saved(name):
            yield name, set(range(source.shape[0], shape[0])) - _trained_rows(job, placement, name)


def _trained_rows(job: MergeJob, placement: Placement, name: str) -> set[int]:
    if not placement.adapters:
        modules = (twin.rpartition(".")[0] for twin in placement.base.ties[name])
        saved = any(f"{module}.trainable_tokens_delta" in placement.unplaced for module in modules)
        return set(trained_tokens(job.adapters[0]) if saved else ())
    layers = (adapter.layers.get(name) for adapter in placement.adapters)
    rows = (layer.token_indices for layer in layers if isinstance(layer, TrainableTokensLayer))
    return {row for by_adapter in rows for row in by_adapter["default"]}
