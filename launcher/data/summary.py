"""What the plan says about the data."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from launcher.config.data import DataConfig
from launcher.data import ledger
from launcher.data.cache import Examples, Part, Role, cut
from launcher.data.encoders import AnyEncoder
from launcher.data.tokens import Encoded, RowStats
from launcher.errors import InputError
from launcher.runs.plan import PinnedData

_MOST_SHOWN = 8
_UNREADABLE = "rows with a text of which the tokenizer knows less than half"


class Summary(BaseModel):
    """Examples and tokens are those of one epoch, with the sources' weights applied."""

    exact: bool
    """If not, the counts are scaled up from a sample."""
    examples: int
    eval_examples: int
    eval_rows: int | None = None
    """How many different prompts those have, where the counts are exact."""
    tokens: int
    trained_tokens: int
    longest: int
    """The tokens of the longest example in either split, as it is trained."""
    truncated: int
    dropped: int
    """Left out for their length, or because what they teach lies beyond `max_length`."""
    dropped_by_transform: int = 0
    """Rows of either split for which `data.transform` returned nothing."""
    also_held_out: int = 0
    """Left out of training, because `data.eval` has them too."""
    unlabelled: int
    """Left out because they have no answer."""
    stop_token_ids: list[int]
    new_token_ids: list[int]
    vocabulary: int
    example: list[tuple[str, bool]]
    """The first row's examples, as pieces of text and whether each is trained."""
    unused_columns: list[str] = Field(default_factory=list)
    """With the fields of turns, as `messages.id`."""
    notes: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)

    def counts(self) -> str:
        filtered = f", {self.dropped_by_transform:,} dropped by data.transform"
        return (
            f"{self.examples:,} examples to train on, {self.eval_examples:,} held out; "
            f"{self.tokens:,} tokens per epoch, {self.trained_tokens:,} of them trained; "
            f"{self.truncated:,} rows truncated, {self.dropped:,} dropped as too long, "
            f"{self.unlabelled:,} without an answer{filtered * bool(self.dropped_by_transform)}."
        )

    def public(self) -> dict[str, Any]:
        """The part of it that `--json` shows."""
        return self.model_dump(exclude={"stop_token_ids", "new_token_ids", "vocabulary", "example"})


def describe(
    data: PinnedData,
    encoder: AnyEncoder,
    report: RowStats,
    counts: Iterable[float],
    example: list[Part],
) -> Summary:
    examples, eval_examples, tokens, trained_tokens = (round(float(count)) for count in counts)
    return Summary(
        exact=True,
        examples=examples,
        eval_examples=eval_examples,
        tokens=tokens,
        trained_tokens=trained_tokens,
        longest=report.largest_sample or min(report.longest, encoder.max_length),
        truncated=report.truncated.count,
        dropped=report.dropped.count + report.cut_off.count + report.made_equal.count,
        dropped_by_transform=report.filtered.count,
        unlabelled=report.unanswered.count,
        stop_token_ids=encoder.stop_token_ids(report.kinds),
        new_token_ids=encoder.new_token_ids,
        vocabulary=len(encoder.tokenizer),
        example=_shown(encoder.tokenizer, example),
        unused_columns=sorted(report.unused),
        notes=[
            *encoder.notes(report.kinds),
            *_split_note(encoder, report),
            *ledger.note(sorted(report.unused)),
        ],
        warnings=encoder.warnings + _losses(encoder, data, report),
    )


def estimate(
    settings: DataConfig,
    data: PinnedData,
    encoder: AnyEncoder,
    sample: list[Encoded],
    read: dict[int, float],
) -> Summary:
    """Scale a sample up, source by source. `read` is the share that was read of each file."""
    whole: dict[int, float] = defaultdict(float)
    sampled: dict[int, float] = defaultdict(float)
    for number, file in enumerate(data.files):
        whole[file.source] += file.used
        sampled[file.source] += file.used * read.get(number, 0)
    report, unweighted = RowStats(), {"train": 0.0, "eval": 0.0}
    totals = {"train": np.zeros(3), "eval": np.zeros(3)}
    for batch in sample:
        file, rows = data.files[batch.file], batch.rows
        scale = whole[file.source] / max(sampled[file.source], 1)
        report.add(batch.report, scale)
        unweighted[file.side] += scale * len(rows)
        counts = np.array([len(rows), rows["length"].sum(), rows["labels"].sum()])
        totals[file.side] += scale * file.weight * counts
    kept = [batch for batch in sample if len(batch.rows) and data.files[batch.file].side == "train"]
    if not kept:
        raise refuse_empty("train", encoder, data, report)
    require_readable(data, report, unweighted)
    size = settings.eval_size or 0
    share = size if size < 1 else min(size / unweighted["train"], 1)
    examples, tokens, trained = totals["train"] * (1 - share)
    held_out = totals["eval"][0] + share * unweighted["train"]
    ids, trained_ids, rows = kept[0].ids, kept[0].trained, kept[0].rows
    ends = np.cumsum([0, *rows["length"][: _first_row(rows)]])
    example = [
        part
        for start, end in pairwise(ends)
        for part in cut(ids[start:end], trained_ids[start:end], kept[0].parts)
    ]
    result = describe(data, encoder, report, [examples, held_out, tokens, trained], example)
    result.exact = False
    result.warnings = [f"Estimated. {warning}" for warning in result.warnings]
    result.notes.append(
        f"The counts are estimated from {sum(len(batch.rows) for batch in sample):,} rows at the "
        "start of the files. All rows are checked when the data is prepared."
    )
    return result


def first_row(examples: Examples) -> list[Part]:
    """The sequences of all the examples that the first row gave."""
    start = examples.subset(np.arange(min(len(examples), _MOST_SHOWN)))
    count = min(_first_row(start.rows), len(set(start.numbers(range(len(start))))))
    return [part for i in range(count) for part in examples.parts(i)]


def _first_row(rows: NDArray[np.void]) -> int:
    """How many examples at the start come from one row."""
    origins = rows[["file", "line", "hash"]][:_MOST_SHOWN].tolist()
    return len(list(next(groupby(origins))[1]))


def _shown(tokenizer: Any, parts: list[Part]) -> list[tuple[str, bool]]:
    shown: list[tuple[str, bool]] = []
    if parts[0].role in (Role.WHOLE, Role.SEQUENCE):
        kind = "example" if parts[0].role == Role.WHOLE else "sequence"
        for number, part in enumerate(parts, 1):
            shown += [(f"\n\n{kind} {number} of the same row: ", False)] * (number > 1)
            shown += _pieces(tokenizer, part.ids, part.mask)
        return shown
    for role, own in groupby(parts, lambda part: part.role):
        part, name = next(own), Role(role).name.lower().removeprefix("lone_")
        trained = part.mask & (role in (Role.CHOSEN, Role.REJECTED))
        shown += [(f"\n{name}: ", False), *_pieces(tokenizer, part.ids, trained)]
    return shown


def _pieces(
    tokenizer: Any, ids: NDArray[Any], trained: NDArray[np.bool_]
) -> list[tuple[str, bool]]:
    result, count, shown = [], 0, 0
    for is_trained, run in groupby(trained):
        count += len(list(run))
        # Decoded alone, a piece would lose its leading space to a SentencePiece tokenizer.
        text = tokenizer.decode(ids[:count].tolist(), clean_up_tokenization_spaces=False)
        result.append((text[shown:], bool(is_trained)))
        shown = len(text)
    return result


def _split_note(encoder: AnyEncoder, report: RowStats) -> list[str]:
    count = report.in_pieces.count
    return [f"Texts split into pieces that fit {encoder.limit}): {count:,}."] if count else []


def _losses(encoder: AnyEncoder, data: PinnedData, report: RowStats) -> list[str]:
    """What was cut or left out."""
    limit = f"{encoder.limit}; the longest has {report.longest:,} tokens)"
    sentences = [
        (report.truncated, f"Rows truncated to {limit}"),
        (report.dropped, f"Rows dropped for being longer than {limit}"),
        (report.cut_off, f"Rows dropped because their answer starts beyond {limit}"),
        (report.made_equal, f"Pairs dropped because their answers differ only beyond {limit}"),
        (report.unreadable, f"Training {_UNREADABLE}"),
        (report.unreadable_held_out, f"Held-out {_UNREADABLE}"),
        (report.unanswered, "Rows dropped because their answer is empty or has weight 0"),
        (
            report.quoted,
            "Rows that quote a token which opens or ends a turn, and have it as plain text",
        ),
        (
            report.forgotten,
            "Rows with an untrained turn whose reasoning, or words beside a call, the template "
            "leaves out, as it does in use",
        ),
    ]
    return [
        f"{sentence}: {tally.count:,}, the first at {data.files[tally.first[0]].path}:"
        f"{tally.first[1]}."
        for tally, sentence in sentences
        if tally.count
    ]


def refuse_empty(split: str, encoder: AnyEncoder, data: PinnedData, report: RowStats) -> InputError:
    reasons = _losses(encoder, data, report)
    if report.filtered.count:
        reasons.append(f"Rows dropped by data.transform: {report.filtered.count:,}.")
    too_long = report.cut_off.count or report.dropped.count or report.made_equal.count
    advice = " Raise data.max_length." if too_long else ""
    return InputError(
        " ".join([f"data.{split}: no row is left with a token to learn.", *reasons]) + advice
    )


def require_readable(data: PinnedData, report: RowStats, rows: Mapping[str, float]) -> None:
    """`rows` counts those of each split's files."""
    for split, tally in (("train", report.unreadable), ("eval", report.unreadable_held_out)):
        if 2 * tally.count > rows[split]:
            raise InputError(
                f"data.{split}: the model's tokenizer cannot read these rows. In {tally.count:,} "
                f"of {rows[split]:,.0f}, most of the query or passage becomes its unknown token, "
                f"first at {data.files[tally.first[0]].path}:{tally.first[1]}. Take a model that "
                "knows their script."
            )
