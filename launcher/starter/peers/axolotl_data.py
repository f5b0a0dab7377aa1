"""The datasets of an axolotl config."""

import os

from launcher.starter.peers import datasets, trainer
from launcher.starter.peers.datasets import Dataset
from launcher.starter.peers.experiment import Experiment
from launcher.starter.peers.settings import PeerConfig, Reasons

_TEMPLATES = {
    "alpaca": "alpaca",
    "chatml": "chatml",
    "llama3": "llama3",
    "gemma": "gemma",
    "mistral_v1": "mistral_v1",
    "mistral_v2v3": "mistral",
    "phi_3": "phi3",
    "phi_35": "phi3",
    "phi_4": "phi4",
    "zephyr": "zephyr",
}
_LONG_ROWS = {"drop": "drop", "truncate": "truncate", "raise": "refuse"}
_ALPACA = {"prompt": "instruction", "input": "input", "completion": "output"}
_FIELDS = {
    "field_messages": "messages",
    "field_tools": "tools",
    "field_system": "system",
    "field_instruction": "prompt",
    "field_prompt": "prompt",
    "field_input": "input",
    "field_output": "completion",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
}
_PAIRS = {"icr": "input", "intel": "question", "prompt_pairs": "prompt"}
"""The prompt's column in the DPO types that name one."""
_WHOLE_PAIRS = ("default", "argilla", "argilla_chat", "ultra")
_SO_HERE = {
    "roles_to_train": (["assistant"], ["gpt"], ["gpt", "assistant"], ["assistant", "gpt"]),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "field_thinking": ("reasoning_content", "reasoning", "thinking"),
    "message_field_training": ("train", "training", "weight", "loss", "loss_mask"),
}
_NEEDLESS: Reasons = {
    "It is found from the files and the template.": (
        "ds_type template_thinking_key split_thinking preprocess_shards"
    ),
}
_LACKING: Reasons = {
    "The assistant's turns are trained whole, each with its end token.": (
        "roles_to_train train_on_eos train_on_eot message_field_training*"
    ),
    "data.transform can change or drop rows.": (
        "drop_system_message input_transform field_thinking shards shards_idx skip"
    ),
    "A dataset's loading script is never run.": "trust_remote_code",
    "Save the template as a file, and name that in data.template.": "chat_template_jinja",
}
_MISSING = "The launcher reads local files and whole splits of hub datasets. Download the others."


def translate(run: Experiment) -> list[Dataset]:
    """Write the `data` section, and return the datasets to train on."""
    theirs = run.theirs
    key = theirs.first("datasets", "pretraining_dataset")
    train, held_out = _listed(run, key, "train"), _listed(run, "test_datasets", "test")
    datasets.ignore_unread_columns(run, train + held_out)
    _template(run, train + held_out)
    datasets.write(run, "data.train", train, key, _MISSING)
    if held_out:
        datasets.write(run, "data.eval", held_out, "test_datasets", _MISSING)
    trainer.held_out(run, "val_set_size")

    run.put("data.max_length", theirs.count("sequence_len", 512), "sequence_len")
    strategy = "excess_length_strategy"
    if train and all(one.plain for one in train + held_out):
        run.put("data.long_rows", "split", strategy, comment="as axolotl does with documents")
    elif theirs.word(strategy, "drop") not in _LONG_ROWS:
        raise theirs.error(strategy, f"must be one of {', '.join(_LONG_ROWS)}")
    else:
        run.put("data.long_rows", _LONG_ROWS[theirs.word(strategy, "drop")], strategy)
        if any(one.plain for one in train):
            run.mark("data.long_rows", "axolotl splits the long documents among these rows.")
    if theirs.on("train_on_inputs") and not theirs.on("rl"):
        run.put("data.train_on_prompt", True, "train_on_inputs")
    theirs.carry("data.train_on_prompt, which is off by default", "train_on_inputs")
    if theirs.on("curriculum_sampling"):
        run.put("data.shuffle", False, "curriculum_sampling")
    said = "The order of the rows is drawn anew in each epoch."
    theirs.needless(said, *theirs.matching("curriculum_sampling shuffle_*"))
    if theirs.has("default_system_message"):
        prompt = theirs.text("default_system_message")
        run.put("data.system_prompt", prompt, "default_system_message")
        run.mark("data.system_prompt", "axolotl may not have added this to the training rows.")
    trainer.optional(run, {"chat_template_kwargs": "data.template_options"})
    return train


def _listed(run: Experiment, key: str, split: str) -> list[Dataset]:
    given, found = run.theirs.get(key, []), []
    for number, entry in enumerate(given if isinstance(given, list) else [given]):
        values = {"path": entry} if isinstance(entry, str) else entry
        theirs = run.theirs.inner(key, values, f"{key}.{number}")
        files = theirs.names("data_files")
        parts = [_source(run, theirs, file, split) for file in files or [""]]
        kind = _kind(run, theirs, key == "pretraining_dataset")
        for one in parts:
            one.columns, one.usual, one.implied = kind.columns, kind.usual, kind.implied
            one.plain, one.template = kind.plain, kind.template
        theirs.sort_out(_NEEDLESS, _LACKING)
        found += parts
    return found


def _source(run: Experiment, theirs: PeerConfig, file: str, split: str) -> Dataset:
    path = theirs.text("path")
    dataset = Dataset(theirs.prefix.rstrip("."), theirs)
    local = run.find(path)
    if file:
        # The path is then a folder, a hub dataset, or a format's name such as `json`.
        local = run.find(file) or run.find(os.path.join(path, file))  # noqa: PTH118
        if not local and "/" not in path and "://" not in file:
            dataset.path = file
    elif path and "://" not in path:
        dataset.path = path
    if local:
        dataset.place(run, local)
    if dataset.path:
        theirs.carry("the source's path", "path", "data_files")
    else:
        theirs.lose(_MISSING, "path", "data_files")
    for key, ours in (("name", "subset"), ("revision", "revision")):
        if theirs.has(key) and not local:
            dataset.options[ours] = theirs.text(key)
            theirs.carry(f"the source's {ours}", key)
        theirs.needless("The data is local.", key)
    dataset.choose_split("split", split if not file else "train")
    return dataset


def _kind(run: Experiment, theirs: PeerConfig, pretraining: bool) -> Dataset:
    """How its rows are read, from its `type` and its fields."""
    kind = Dataset("")
    if isinstance(theirs.get("type"), dict):
        custom = theirs.section("type")
        _fields(custom, kind)
        said = "Rows are rendered with the chat template. data.transform can rewrite their text."
        custom.sort_out({}, {said: "*format system_prompt"})
        return kind
    name = theirs.word("type", "pretrain" if pretraining else "")
    family, _, variant = name.partition(".")
    if name in ("completion", "pretrain"):
        column = theirs.text(key := theirs.first("field", "text_column"), "text")
        kind.columns, kind.usual, kind.plain = {"text": column}, column == "text", True
        theirs.carry("the source's columns", key)
    elif name in ("alpaca", "alpaca:instruct", "alpaca:chatml"):
        kind.columns, kind.template = dict(_ALPACA), "alpaca"
        if name == "alpaca:chatml":
            kind.template = "chatml"
            theirs.lose("It is ChatML here too, but without Alpaca's system prompt.", "type")
    elif family == "chat_template":
        # The config's own chat_template replaces the tokenizer's, and so is its default.
        own = theirs.word("chat_template")
        whole = run.theirs.word("chat_template", own or "tokenizer_default")
        kind.template = whole if own in ("", "tokenizer_default") else own
        theirs.carry("data.template", "chat_template")
    elif family in _TEMPLATES and run.theirs.on("rl") and variant in (*_PAIRS, *_WHOLE_PAIRS):
        kind.template = family
        if variant in _PAIRS:
            kind.columns = {"prompt": _PAIRS[variant], "system": "system"}
            kind.columns |= {"chosen": "chosen", "rejected": "rejected"}
            kind.usual = variant != "icr"
    elif not name:
        run.notes.append(f"{theirs.prefix}type is not given, so its rows are read by their shape.")
    else:
        theirs.lose(f"The launcher lacks the format {name}. Rows are read by their shape.", "type")
    theirs.carry("the rows' shape and data.template", "type")
    _fields(theirs, kind)
    _turns(theirs)
    for key, usual in _SO_HERE.items():
        if theirs.get(key) in usual:
            theirs.needless("It is so here too.", key)
    return kind


def _fields(theirs: PeerConfig, kind: Dataset) -> None:
    for key in filter(theirs.has, _FIELDS):
        kind.columns[_FIELDS[key]], kind.usual = theirs.text(key), False
        theirs.carry("the source's columns", key)
    if "messages" in kind.columns:  # These are read there too, without being named.
        kind.implied = ("tools", "system")


def _turns(theirs: PeerConfig) -> None:
    keys = ("message_property_mappings", "message_field_role", "message_field_content", "roles")
    fields, roles = theirs.get(keys[0], {}), theirs.get("roles", {})
    known = isinstance(fields, dict) and isinstance(roles, dict)
    if known:
        role = str(fields.get("role", theirs.text(keys[1], "role")))
        content = str(fields.get("content", theirs.text(keys[2], "content")))
        names = [
            (str(ours), str(name))
            for ours, given in roles.items()
            for name in (given if isinstance(given, list) else [given])
        ]
        known = datasets.knows_turns(role, content, names)
        known &= all(
            ours == name for ours, name in fields.items() if ours not in ("role", "content")
        )
    if known:
        theirs.needless("These names are recognized.", *keys)
    else:
        theirs.lose(datasets.RENAME, *keys)


def _template(run: Experiment, listed: list[Dataset]) -> None:
    theirs = run.theirs
    whole = theirs.word("chat_template")
    names = [*dict.fromkeys(one.template or whole for one in listed if not one.plain)]
    name, _, fallback = (names or [""])[0].partition("_fallback_")
    keys = ["chat_template"] * (name == whole.partition("_fallback_")[0])
    if theirs.has("chat_template_jinja") and name in ("", "jinja", "tokenizer_default"):
        keys.append("chat_template_jinja")
        if run.find(text := theirs.text("chat_template_jinja")):
            run.put("data.template", run.located(text), *keys)
        else:
            said = "Save the text of chat_template_jinja as a file, and name that in data.template."
            theirs.lose(said, *keys)
            run.leave_open("data.template", said, "chat.jinja")
    else:
        datasets.template(run, name, _TEMPLATES, *keys)
    if fallback:
        run.mark("data.template", f"null is the model's own. If it has none, name {fallback}.")
    if name == "alpaca" and not all(one.plain or "completion" in one.columns for one in listed):
        run.mark("data.template", "It opens with Alpaca's preamble, unlike axolotl's for chats.")
    if len(names) > 1:
        said = ", ".join(name or "the model's" for name in names)
        run.mark("data.template", f"A run has one template, but their datasets have {said}.")
    theirs.needless("No dataset is rendered with it.", "chat_template", "chat_template_jinja")
