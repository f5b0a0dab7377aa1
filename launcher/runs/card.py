"""What a model card says of a run."""

from pathlib import Path
from typing import Any

from launcher.artifacts import card, snippets
from launcher.artifacts.card import Card
from launcher.artifacts.files import read_settings
from launcher.artifacts.findable import hub_name
from launcher.config.data import TEMPLATES
from launcher.config.schema import Config
from launcher.runs import delivery, metrics
from launcher.runs.folder import RunFolder

_ALWAYS = {"batch_size", "learning_rate", "schedule", "seed"}
_IF_GIVEN = {"warmup_steps", "warmup_ratio", "weight_decay", "loraplus_ratio", "epochs"}


def of_run(run: RunFolder, step: int | None = None) -> Card:
    """With the scores of that step, or else of the result."""
    config, plan = run.config(), run.plan()
    if rounds := run.rounds.finished():
        before, after = rounds[0].evaluation, rounds[-1].evaluation
        if rounds[-1].own:  # Those are means over several adapters.
            after = {}
    else:
        made = delivery.read(run)
        step = step or (made.step if made else None)
        before = metrics.evaluation_at(run.metrics, 0) or {}
        after = (metrics.evaluation_at(run.metrics, step) if step else None) or {}
    scores = metrics.held_out(after).items()
    sources = (source.path for source in config.data.sources("train"))
    fetched = {name.partition("@")[0] for name in plan.data.commits}
    return Card(
        base=plan.model,
        found_as=hub_name(plan.model, config.model.hub_name),
        settings=_settings(config, None if rounds else step),
        scores={name.removeprefix("eval_"): (before.get(name), one) for name, one in scores},
        datasets=sorted(fetched.intersection(sources)),
    )


def of_result(facts: Card, folder: Path) -> str:
    """For `adapter/` or `model/`, whose other files are in `folder`."""
    if not (folder / "adapter_config.json").is_file():
        return facts.text("A fine-tuned", *snippets.usage(folder, folder))
    facts.settings["adapter"] = card.of_adapter(read_settings(folder, "adapter_config.json"))
    return facts.text("An adapter for", *snippets.usage(folder, facts.base.path))


def _settings(config: Config, step: int | None) -> dict[str, Any]:
    # A user's task may have anything among its options, and their code is named by its path.
    options = config.task.dump_without_folders(exclude={"type", *(config.task.model_extra or ())})
    for key, name in config.task.other_models.items():
        if (option := key.removeprefix("task.")) in options and name.startswith("/"):
            options[option] = Path(name).name
    if mine := config.task.mining:  # Its models may be named by their paths too.
        options["mine"] = mine.model_dump(include={"negatives", "ranks", "pick", "margin"})
    train, data = config.train.model_dump(mode="json"), config.data
    sections = {
        "task": {"type": config.task.name} | options,
        "model": config.model.model_dump(include={"quantize", "new_tokens"}),
        "data": data.model_dump(include={"system_prompt", "template_options", "max_length"})
        | {"template": data.template if data.template in TEMPLATES else None},
        "train": {"steps": step}
        | {k: v for k, v in train.items() if k in _ALWAYS or (v and k in _IF_GIVEN)},
        "federated": config.federated.model_dump(include={"rounds", "aggregation", "schedule"})
        if config.federated
        else {},
    }
    given = {
        name: {key: value for key, value in section.items() if value not in (None, [], {})}
        for name, section in sections.items()
    }
    return {name: section for name, section in given.items() if section}
