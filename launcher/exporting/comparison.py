"""Comparing a server with the trained model. A difference that rounding cannot explain fails."""

import math
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import NamedTuple, Protocol

import numpy as np

from launcher import events
from launcher.config.export import ExportConfig
from launcher.errors import RunError
from launcher.exporting.reference import Reference
from launcher.exporting.report import ExportReport, Losses
from launcher.exporting.samples import CheckQuestion, ScoredText

_LEAST_GAIN = 0.01
"""Nats a token. A share of less would be noise."""
_WORTH_A_WARNING = 0.9
_OTHER_TOKENS = "makes other tokens of a prompt than training"


class Tolerance(NamedTuple):
    logits: float
    """The mean distance between the logits of two programs that have the same model."""
    tie: float
    """Two tokens whose log-probabilities are closer than this may change places."""


FLOAT32, HALF = Tolerance(0.01, 0.1), Tolerance(0.15, 0.5)


class ServedPrompt(NamedTuple):
    """As far as the server tells it."""

    text: str | None
    ids: list[int] | None
    length: int


class ModelServer(Protocol):
    name: str

    def prompt(self, question: CheckQuestion) -> ServedPrompt | None:
        """Nothing for a kind of question that it does not take."""

    def stops_at(self, token: int) -> bool | None:
        """Nothing if it does not tell."""

    def answer(self, question: CheckQuestion, most: int) -> tuple[str, bool]:
        """The greedy one, and whether it ended by itself."""

    def log_probs(self, text: ScoredText) -> list[float] | None: ...


@dataclass(frozen=True)
class ServerCheck:
    reference: Reference
    settings: ExportConfig
    report: ExportReport

    def compare(self, server: ModelServer, tolerance: Tolerance | None) -> None:
        """Add what holds to the report, or raise. A quantized model has no `tolerance`."""
        taken = self._prompts(server)
        stops = self._stops(server)
        served = [server.log_probs(text) for text in self.reference.rows.scored]
        log_probs = np.concatenate([one for one in served if one]) if all(served) else None
        said = [f"the prompts of training for {len(taken)} conversations or texts", *stops]
        if log_probs is not None and tolerance:
            said.append(self._distance(server, log_probs, tolerance))
        answered = [one for one in self.reference.answered if any(one is own for own in taken)]
        equal = sum(self._is_equal(server, one, tolerance) for one in answered)
        said.append(f"the greedy answers to {equal} of {len(answered)} prompts")
        self.report.checked_by = [*dict.fromkeys([*self.report.checked_by, server.name])]
        self.report.prompts, self.report.equal_answers = len(answered), equal
        when = " before quantization" * bool(tolerance and self.settings.is_quantized)
        self.report.checked.append(f"{server.name}{when} has {'; '.join(said)}.")
        if log_probs is not None and not when:
            self._gain(log_probs, is_judged=not tolerance)

    def _prompts(self, server: ModelServer) -> list[CheckQuestion]:
        taken, odd, tokenizer = [], [], self.reference.prompter.tokenizer
        for question in self.reference.rows.questions:
            if not (served := server.prompt(question)):
                continue
            # A server may take BOS out of the text, and add it as a token.
            texts = question.text, question.text.removeprefix(tokenizer.bos_token or "")
            if served.text is not None and served.text not in texts:
                where = _parting(question, texts[served.text[:4] != texts[0][:4]], served.text)
                raise self._failure(server, f"has another chat template than training: {where}")
            if served.length == len(question.ids) and served.ids in (None, question.ids):
                taken.append(question)
            elif question.origin:
                odd.append(question.origin)
            else:
                where = f"{served.length} tokens for training's {len(question.ids)}"
                if served.ids:
                    both = map(tokenizer.convert_ids_to_tokens, (question.ids, served.ids))
                    where = _parting(question, *map(" ".join, both))
                raise self._failure(server, f"{_OTHER_TOKENS}: {where}")
        # Two tokenizers may differ on a rare character, which nobody can mend.
        rows = len(odd) + sum(bool(one.origin) for one in taken)
        if len(odd) > rows / 4:
            raise self._failure(server, f"{_OTHER_TOKENS}, as for {odd[0]}")
        if odd:
            said = f"{server.name} {_OTHER_TOKENS} for {len(odd)} of {rows} rows"
            events.warn(f"{said}, such as {odd[0]}. It may hold a rare character.")
            self.report.checked = [*dict.fromkeys([*self.report.checked, f"{said}."])]
        if not taken:
            raise self._failure(server, "took none of the prompts")
        return taken

    def _stops(self, server: ModelServer) -> list[str]:
        tokenizer = self.reference.prompter.tokenizer
        stops = {tokenizer.decode([one]): server.stops_at(one) for one in self.reference.stops}
        if missed := [name for name, stopped in stops.items() if stopped is False]:
            raise self._failure(server, f"does not stop at {missed[0]}, which ends an answer")
        return [f"the stop token `{name}`" for name, stopped in stops.items() if stopped]

    def _distance(self, server: ModelServer, served: np.ndarray, tolerance: Tolerance) -> str:
        own, base = self.reference.log_probs, self.reference.base_log_probs
        distance = np.abs(served - own).mean()
        # A token's log-probability follows its logit by 1 - p.
        allowed = tolerance.logits * max(float(-np.expm1(own).mean()), 0.1)
        if not distance <= allowed:
            raise self._failure(
                server,
                f"computes another model: its log-probabilities are {distance:.3f} from the "
                f"trained model's on average, where rounding explains {allowed:.3f}. The adapter's "
                "scale may be wrong",
            )
        if base is not None and np.abs(own - base).mean() < 4 * allowed:
            self._note(
                "the adapter's scale, as training has changed the model too little for that."
            )
        return f"log-probabilities within {distance:.1e} on average"

    def _is_equal(
        self, server: ModelServer, one: CheckQuestion, tolerance: Tolerance | None
    ) -> bool:
        prompter, stops = self.reference.prompter, self.reference.trained.stops
        ids = one.answer[: len(one.answer) - (has_ended := one.answer[-1] in stops)]
        text, stopped = server.answer(one, len(one.answer))
        # Servers differ in what they make of half a character, and of the space around an answer.
        given, own = (t.partition("\ufffd")[0].strip() for t in (text, prompter.text(ids)))
        is_whole = "\ufffd" not in prompter.text(ids)
        must_stop = has_ended and one.answer[-1] in self.reference.stops
        if given == own and (stopped or not must_stop) if is_whole else given.startswith(own):
            return True
        starts = (prompter.text(ids[: n + 1]).strip() for n in range(len(ids)))
        parted = next(
            (n for n, start in enumerate(starts) if not given.startswith(start)), len(ids)
        )
        # The server's other token may begin like the trained one.
        if tolerance and min(one.margins[max(parted - 1, 0) : parted + 1]) > tolerance.tie:
            problem = "does not stop" if given == own else _parting(one, own, given)
            raise self._failure(server, f"gives another greedy answer: {problem}")
        return False

    def _gain(self, served: np.ndarray, is_judged: bool) -> None:
        reference, report = self.reference, self.report
        if not reference.has_data or reference.base_log_probs is None:
            self._note(
                "the gain in loss, as the run's data has no answers, or it or the base is gone."
            )
            return
        texts = reference.rows.scored
        signs = np.concatenate([np.full(len(one.places), -one.sign) for one in texts])
        base, own, got = (
            x * signs for x in (reference.base_log_probs, reference.log_probs, served)
        )
        kind, gain = reference.rows.kind, float(base.mean() - own.mean())
        report.losses = Losses(
            rows=kind, tokens=len(own), base=base.mean(), trained=own.mean(), served=got.mean()
        )
        figures = (
            f"On {len(own):,} tokens of {kind} rows, the loss is {got.mean():.4f}, against "
            f"{own.mean():.4f} of the trained model and {base.mean():.4f} of the base."
        )
        report.checked.append(figures)
        if gain < _LEAST_GAIN:
            self._note(
                "the share of the gain that is retained, as training gained next to nothing."
            )
            return
        report.retained_gain = kept = float(base.mean() - got.mean()) / gain
        report.checked[-1] += f" That retains {kept:.0%} of the gain."
        error = float((got - own).std()) / math.sqrt(len(own)) / gain
        lost = f"{self.settings.quantize} retains {kept:.0%} of the gain from training"
        if is_judged and not kept + 2 * error >= self.settings.min_retained:
            raise RunError(
                f"The export {report.name} failed its check: {lost}. {figures} Take a type with "
                "more bits, or lower min_retained."
            )
        if is_judged and kept < _WORTH_A_WARNING:
            events.warn(f"{lost}. A type with more bits would retain more.")

    def _note(self, text: str) -> None:
        self.report.not_checked = [*dict.fromkeys([*self.report.not_checked, text])]

    def _failure(self, server: ModelServer, problem: str) -> RunError:
        return RunError(
            f"The export {self.report.name} failed its check, and was not written. {server.name} "
            f"{problem}. To write it all the same, give --no-check or `check: false`."
        )


def _parting(question: CheckQuestion, expected: str, found: str) -> str:
    """The data is not quoted, since a log is less private."""
    same = len([*takewhile(bool, map(eq, expected, found))])
    if question.origin:
        return f"for {question.origin}, from character {same + 1} on"
    shown = slice(max(same - 20, 0), same + 40)
    return f"{found[shown]!r} in place of {expected[shown]!r}"
