"""What the next attempt does differently after one has run out of memory. No torch."""

from launcher.config.schema import Config
from launcher.runs import metrics
from launcher.runs.folder import RunFolder, Setup
from launcher.runs.plan import Plan, Strategy
from launcher.runs.records import Attempt
from launcher.sizing import memory, strategy


def next_strategy(run: RunFolder, last: Attempt) -> Strategy | None:
    """None if nothing is left that would need less."""
    if not (setup := run.read("setup", Setup)):
        return None
    config, plan, longest = run.config(), run.plan(), setup.longest_example
    # The last attempt may have ended before it could say what it chose.
    failed = strategy.repeated(config, plan, last.layout, setup.choice, last)
    reached = memory.micro_batch_tokens(config, plan.size, last.layout, failed, longest)
    step = metrics.progress(run.metrics).step + 1
    if step <= setup.steps and not config.federated:
        reached = min(reached, _most_tokens(config, plan, setup, step, reached))
    return strategy.with_less_memory(config, plan, last.layout, failed, longest, reached)


def _most_tokens(config: Config, plan: Plan, setup: Setup, step: int, budget: int) -> int:
    """In a micro-batch of that step, as far as the token cache tells it."""
    from launcher.data.batches import assign, step_examples  # `status` must not wait for numpy.
    from launcher.data.cache import Prepared

    if not Prepared.exists(plan.data.cache):
        return budget
    examples = Prepared(plan.data.cache).train
    indices = step_examples(config.train, len(examples), step, config.data.shuffle)
    lengths: list[int] = examples.lengths[indices].tolist()
    batches = (batch for part in assign(lengths, setup.ranks, budget) for batch in part)
    return max(sum(lengths[place] for place in batch) for batch in batches)


def lower(run: RunFolder, last: Attempt, attempt: Attempt) -> str | None:
    """Change the new attempt, and say how."""
    if not (choice := next_strategy(run, last)):
        return None
    setup = run.read("setup", Setup)
    assert setup
    attempt.token_budget = choice.token_budget
    changes = [f"micro-batches now hold {choice.token_budget} tokens"]
    if choice.activation_checkpointing and not choice.recomputed_layers:
        attempt.activation_checkpointing = True
        changes.append("activation checkpointing is on")
    if choice.engine != setup.choice.engine:
        attempt.engine = strategy.engine_name(choice.engine)
        changes.append(f"the engine is {attempt.engine}")
    return f"memory ran out, so {' and '.join(changes)}."
