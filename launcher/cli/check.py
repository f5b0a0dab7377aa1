from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.text import Text

from launcher.api.workflows import check as workflow
from launcher.artifacts import quantization
from launcher.cli import targets
from launcher.cli.console import out, print_json, printable, warn
from launcher.cli.options import ConfigFile, Json, Overrides, Restart
from launcher.config.fields import format_size
from launcher.sizing.strategy import engine_name
from launcher.sweeps.loading import load_trials

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport

_SHOWN = 1200
"""The most characters of one piece of the example."""


def check(
    config: ConfigFile, overrides: Overrides = None, restart: Restart = False, json: Json = False
) -> None:
    if sweep := load_trials(config, overrides or ()):
        from launcher.cli.sweep import check_sweep

        check_sweep(sweep, restart, json)
        return
    report = workflow.check(config, overrides or (), restart)
    if json:
        print_json(workflow.public(report))
    else:
        show(report, brief=False)


def show(report: "CheckReport", brief: bool) -> None:
    for label, text in _lines(report, brief):
        out.print(Text.assemble((f"{label:<10}", "bold"), text))
    if not brief:
        out.print("\nThe first example, with its trained tokens in [[ ]]:", style="bold")
        out.print(Text.assemble(*(_piece(*piece) for piece in report.data.example)))
    for warning in report.warnings:
        warn(warning)


def _lines(report: "CheckReport", brief: bool) -> Iterator[tuple[str, str]]:
    model, size, data = report.plan.model, report.plan.size, report.data
    topology, choice = report.topology, report.choice
    about = "" if data.exact else "about "
    commit = f" at {model.revision[:8]}" if model.revision else ""
    yield "Model", f"{model.name}{commit}, {size.parameters:,} parameters"
    if stored := quantization.stored_as(model.path):
        kept = stored in quantization.BITSANDBYTES
        yield "Weights", f"{stored}, {'kept so for QLoRA' if kept else 'dequantized as they load'}"
    yield (
        "Trains",
        f"{size.trainable:,} trainable parameters ({size.trainable / size.parameters:.2%})",
    )
    if report.lora:
        yield "LoRA", str(report.lora)
    if report.plan.targets:
        yield from targets.lines(report.plan.targets, size.parameters, bool(report.plan.init_from))
    held_out = f"{data.eval_examples:,} held out"
    held_out += "; for an eval loss, set data.eval_size" * (not data.eval_examples)
    yield "Examples", f"{about}{data.examples:,} to train on, {held_out}"
    yield "Tokens", f"{about}{data.tokens:,} per epoch, {data.trained_tokens:,} of them trained"
    if not brief:
        yield (
            "Rows",
            (
                f"longest {data.longest:,} tokens; {data.truncated:,} truncated, "
                f"{data.dropped:,} dropped as too long, {data.unlabelled:,} without an answer"
            ),
        )
    yield "Steps", f"{about}{report.steps:,}"
    yield "Batch", f"global batch size {report.global_batch_size:,}, over all ranks"
    if report.plan.batching:
        yield "Batching", str(report.plan.batching)
    yield "Rate", ", ".join(filter(None, [f"{report.learning_rate:g}", report.schedule]))
    devices = "GPUs" if topology.gpus else "CPUs"
    yield (
        "Ranks",
        f"{topology.ranks} ({topology.nodes} x {topology.ranks_per_node} per node), on {devices}",
    )
    yield "Engine", f"{engine_name(choice.engine)}: {choice.reason}"
    if report.run_time:
        yield "Time", str(report.run_time)
    if not brief:
        layers = f"{choice.recomputed_layers or size.layers} of {size.layers} layers"
        saving = f", activation checkpointing in {layers}" * choice.activation_checkpointing
        saving += ", tiled MLPs" * choice.tiled_mlp
        if choice.offloaded_layers:
            saving += f", the inputs of {choice.offloaded_layers} layers offloaded"
        yield "Passes", f"micro-batches of up to {choice.token_budget:,} tokens{saving}"
        each = ", ".join(f"{name} {format_size(n)}" for name, n in report.estimates.items())
        limit = f" (a GPU has {format_size(report.device_memory)})" if report.device_memory else ""
        yield "Memory", f"estimated per rank: {each}{limit}"
    if size.not_counted:
        yield (
            "Note",
            f"The activations could not be counted ({size.not_counted}), so a formula for Llama's "
            "layers estimates them.",
        )
    for note in data.notes:
        yield "Note", note


def _piece(text: str, trained: bool) -> tuple[str, str]:
    if len(text) > _SHOWN:
        text = f"{text[: _SHOWN // 2]} ... {text[-_SHOWN // 2 :]}"
    text = printable(text, keep="\n\t")
    return (f"[[{text}]]", "green") if trained else (text, "")
