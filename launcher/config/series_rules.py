"""What `evaluate:` and `retrain:` can get wrong."""

from collections.abc import Iterator, Mapping

from launcher import secrets, shell
from launcher.config.fields import Conflict
from launcher.config.hints import for_spelling
from launcher.config.schema import Config
from launcher.config.series import HIGHER_IS_BETTER, EvaluateConfig


def conflicts(config: Config) -> Iterator[Conflict]:
    evaluate = config.evaluate or EvaluateConfig()
    held_out = config.holds_out or config.federated
    if config.evaluate and not (held_out or evaluate.command):
        yield (
            ("evaluate", "data.eval", "data.eval_size"),
            "needs rows to evaluate on. Give data.eval, data.eval_size or evaluate.command.",
        )
    if config.retrain.warm_start and config.full:
        yield ("retrain.warm_start", "adapter.type"), "needs an adapter to start from."
    if config.retrain.gate.export and not (config.export and all(e.check for e in config.export)):
        yield ("retrain.gate.export", "export"), "needs an `export:` section whose check is on."
    yield from _commands(config, evaluate)
    if not config.task.is_custom:  # Its metrics are known only once `check` has imported it.
        yield from gate_conflicts(config, config.task.measured(config))


def gate_conflicts(config: Config, metrics: Mapping[str, bool]) -> Iterator[Conflict]:
    """`metrics` are the task's, each with whether higher is better."""
    evaluate, known = config.evaluate or EvaluateConfig(), {**HIGHER_IS_BETTER, **metrics}
    generated = ["exact_match"] * (config.task.generates_answers and bool(evaluate.generate))
    own, gate = ["loss", *metrics, *generated], config.retrain.gate
    if not evaluate.command:
        yield from _unknown_metrics(config, own)
    elif gate.higher_is_better is None and gate.metric not in own:
        yield (
            ("retrain.gate.metric", "retrain.gate.higher_is_better"),
            f'whether more of "{gate.metric}" is better is not known. Set '
            "retrain.gate.higher_is_better to true or false.",
        )
    if gate.metric in own and gate.direction(known) != known[gate.metric]:
        yield (
            ("retrain.gate.higher_is_better", "retrain.gate.metric"),
            f"would promote models whose {gate.metric} is worse. Leave it out.",
        )
    if gate.metric in generated and evaluate.generate < gate.min_rows:
        yield (
            ("evaluate.generate", "retrain.gate.min_rows"),
            f"{evaluate.generate} answers are too few for a gate on exact_match, which needs "
            f"{gate.min_rows}. Raise it, or lower retrain.gate.min_rows.",
        )


def _commands(config: Config, evaluate: EvaluateConfig) -> Iterator[Conflict]:
    commands = {
        "evaluate.command": evaluate.command,
        "retrain.on_promote": config.retrain.on_promote,
        "retrain.notify": config.retrain.notify,
    }
    for key, command in commands.items():
        if not command:
            continue
        if key != "retrain.notify" and secrets.holds_secret(command.run):
            yield (key,), "this would write a secret into the run folder. Move it into a script."
        if not shell.is_complete(command.run):
            yield (key,), "is not a complete shell command."


def _unknown_metrics(config: Config, known: list[str]) -> Iterator[Conflict]:
    gate = config.retrain.gate
    named = {"metric": [gate.metric], "at_least": gate.at_least, "at_most": gate.at_most}
    for key, names in named.items():
        for name in (name for name in names if name not in known):
            yield (
                (f"retrain.gate.{key}",),
                f'"{name}" is not measured, only {" and ".join(known)}.{for_spelling(name, known)}',
            )
