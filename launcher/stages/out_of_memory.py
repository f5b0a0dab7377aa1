"""What the next attempt does differently after one has run out of memory. No torch."""

from launcher.config.fields import format_size
from launcher.runs.folder import RunFolder, Setup
from launcher.runs.plan import Strategy
from launcher.runs.records import Attempt
from launcher.sizing import retry, strategy
from launcher.sizing.host import host_limit


def next_strategy(run: RunFolder, last: Attempt) -> Strategy | None:
    """None if nothing is left that would need less."""
    if not (last.fault and (setup := run.read("setup", Setup))):
        return None
    config, plan = run.config(), run.plan()
    # The last attempt may have ended before it could say what it chose.
    failed = strategy.repeated(config, plan, last.layout, setup.choice, last)
    host = host_limit(config, running=True)
    return retry.with_less_memory(
        config, plan, last.layout, failed, setup.longest_example, last.fault, host
    )


def lower(run: RunFolder, last: Attempt, attempt: Attempt) -> str | None:
    """Change the new attempt, and say how."""
    if not (choice := next_strategy(run, last)):
        return None
    setup = run.read("setup", Setup)
    assert setup
    assert last.fault
    attempt.token_budget = choice.token_budget
    attempt.tiled_mlp, attempt.offloaded_layers = choice.tiled_mlp, choice.offloaded_layers
    changes = [f"micro-batches now hold {choice.token_budget} tokens"]
    if choice.activation_checkpointing and not choice.recomputed_layers:
        attempt.activation_checkpointing = True
        changes.append("activation checkpointing is on")
    if choice.tiled_mlp:
        changes.append("the MLPs are tiled")
    if choice.offloaded_layers:
        changes.append(f"the inputs of {choice.offloaded_layers} layers are offloaded")
    if choice.engine != setup.choice.engine:
        attempt.engine = strategy.engine_name(choice.engine)
        changes.append(f"the engine is {attempt.engine}")
    said = f"memory ran out, so {' and '.join(changes)}."
    shortage = retry.Shortage.read(last.fault.message)
    if shortage and shortage.others > shortage.capacity / 10:
        said += f" Other processes held about {format_size(shortage.others)} of that GPU."
    return said
