"""Turns support tickets into training rows, and stops once the held-out loss has levelled off."""

from launcher.events import Evaluated, Event

PATIENCE = 2
"""How many evaluations in a row may bring no improvement."""
MIN_IMPROVEMENT = 0.05


def clean(row: dict) -> dict | None:
    """A ticket becomes a prompt and a completion. One that was not resolved is dropped."""
    if row["status"] != "resolved":
        return None
    return {"prompt": " ".join(row["ticket"].split()), "completion": row["resolution"]}


def stop_on_plateau(event: Event) -> None:
    """What it remembers is in `event.state`, so a preempted run stops at the same step."""
    if not isinstance(event, Evaluated):
        return
    state = event.state
    if event.eval_loss < state.get("best", float("inf")) - MIN_IMPROVEMENT:
        state.update(best=event.eval_loss, waited=0)
    else:
        state["waited"] += 1
    if state["waited"] >= PATIENCE:
        event.stop()
