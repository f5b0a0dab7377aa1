"""Nightly retraining while the data, the series' files and its jobs meet with seeded accidents."""

import json
import random
import shutil
from collections import Counter
from itertools import cycle

import numpy as np
import pytest

from launcher.merging.report import problem
from tests.series.nightly import TOPICS, Nightly, losses, rows

NOTICEABLE = 0.05
"""In nats per token, about a hundredth of the base's loss."""


class Year:
    def __init__(self, folder, model, seed):
        self.draw, self.base = random.Random(seed), model
        self.series = Nightly(folder, model, retrain={"keep": 3})
        self.truth = {topic: rows(topic, range(100, 140)) for topic in TOPICS}
        self.counts, self.scores = Counter(), {}
        self.served, self.mended_on, self.accepts_on = model, 0, None

    def night(self, number, accident):
        self.number, self.kill, self.expected, self.may_be_worse = number, None, set(), False
        if number >= self.mended_on:
            self.grow()
        self.counts[accident.__name__] += 1
        accident(self)
        accept = " --accept" * (number == self.accepts_on)
        done = self.series.give(f"retrain run.yaml --quiet{accept}", None, kill_when=self.kill)
        events = self.series.events()
        self.counts.update(f"notified {event}" for event in events)
        if done.code == -9:
            self.counts["killed"] += 1
            self.expected = {"failed"}
            self.look()
            done = self.series.give("retrain run.yaml --quiet", None)
            events += self.series.events()
        assert done.code in (0, 1, 2), str(done)
        assert self.expected <= set(events), f"{accident.__name__}: {events}\n{done}"
        assert not done.code or {"failed", "held"} & set(events), str(done)
        self.look()

    def look(self):
        """What a server finds must be whole, and no worse than what it found before."""
        merged = (self.series.output / "current" / "merged").resolve()
        assert merged == self.base or problem(merged) is None
        before, after = self.score(self.served), self.score(merged)
        gaps = after - before
        least = gaps.mean() - 2 * gaps.std(ddof=1) / len(gaps) ** 0.5
        assert self.may_be_worse or least <= NOTICEABLE, (self.number, self.served, merged)
        if not self.may_be_worse:
            self.worst = max(getattr(self, "worst", -1), gaps.mean())
        self.served = merged

    def score(self, model):
        if model not in self.scores:
            self.scores[model] = np.array([loss for loss, _ in losses(model)])
        return self.scores[model]

    def grow(self):
        topic = self.draw.choice(list(TOPICS))
        if self.draw.random() < 0.7:
            start = 100 + len(self.truth[topic])
            self.truth[topic] += rows(topic, range(start, start + self.draw.randrange(1, 5)))
        for name, records in self.truth.items():
            self.series.write(name, records)

    def spoilt(self):
        """A topic whose file stays as it is left now for a night or three."""
        self.mended_on = self.number + self.draw.randrange(1, 4)
        return self.draw.choice(list(TOPICS))

    def nothing(self):
        pass

    def cut_short(self):
        if (file := self.series.file(self.spoilt())).exists():
            content = file.read_bytes()
            file.write_bytes(content[: int(len(content) * self.draw.random())])

    def emptied(self):
        self.series.file(self.spoilt()).write_bytes(b"")

    def removed(self):
        self.series.file(self.spoilt()).unlink(missing_ok=True)

    def exported_anew(self):
        """In another order and case, with a BOM, CRLF and a line break after each answer."""
        topic = self.spoilt()
        records = self.draw.sample(self.truth[topic], len(self.truth[topic]))
        changed = (
            {"prompt": r["prompt"].upper(), "completion": r["completion"] + "\n"} for r in records
        )
        text = "".join(json.dumps(row) + "\r\n" for row in changed)
        self.series.file(topic).write_text(text, encoding="utf-8-sig")

    def exported_wrongly(self):
        topic = self.spoilt()
        self.series.write(topic, [row | {"completion": "null"} for row in self.truth[topic]])

    def link_deleted(self):
        (self.series.output / "current").unlink()
        self.expected = {"repaired"}

    def history_damaged(self):
        files = [self.series.output / "series.json", self.series.output / ".spare/series.json"]
        for file in files[: self.draw.randrange(1, 3)]:
            file.write_bytes(file.read_bytes()[: self.draw.randrange(100)])
        self.expected = {"repaired"}

    def model_damaged(self):
        if self.served != self.base:
            weights = self.served / "model.safetensors"
            weights.write_bytes(weights.read_bytes()[:-100])
            self.expected, self.may_be_worse = {"failed"}, True

    def run_deleted(self):
        if self.served != self.base:
            shutil.rmtree(self.served.parent)
            self.expected, self.may_be_worse = {"failed"}, True

    def job_killed(self):
        stage = self.draw.choice(["train", "merge", "evaluate"])
        earlier = set(self.series.output.glob(f"run-*/state/{stage}.json"))

        def is_running():
            records = set(self.series.output.glob(f"run-*/state/{stage}.json")) - earlier
            return any('"running"' in record.read_text() for record in records)

        self.truth["food"] += rows("food", [100 + len(self.truth["food"])])
        self.series.write("food", self.truth["food"])
        self.kill = is_running

    def rolled_back(self):
        if self.series.give("rollback models", None).code == 0:
            self.may_be_worse, self.expected = True, {"rolled back"}
            self.look()
            self.accepts_on = max(self.number, self.mended_on) + 1
            self.may_be_worse, self.mended_on = False, self.accepts_on - 1


OF_THE_DATA = [
    Year.cut_short,
    Year.emptied,
    Year.removed,
    Year.exported_anew,
    Year.exported_wrongly,
]
OTHERS = [
    *(Year.link_deleted, Year.history_damaged, Year.model_damaged, Year.run_deleted),
    *(Year.job_killed, Year.rolled_back),
]


def live(year, accidents):
    year.night(0, Year.nothing)
    for number, accident in enumerate(accidents, 1):
        # Whoever accepts has looked at the data first.
        is_careful = accident in OF_THE_DATA and number <= (year.accepts_on or 0)
        year.night(number, Year.nothing if is_careful else accident)
    print(dict(sorted(year.counts.items())), f"largest rise {year.worst:.4f}")
    print(f"test loss {year.score(year.base).mean():.3f} to {year.score(year.served).mean():.3f}")


def test_a_bad_week(tmp_path, llama):
    week = [Year.exported_wrongly, Year.history_damaged, Year.job_killed, Year.model_damaged]
    year = Year(tmp_path, llama, seed=1)
    live(year, week)
    assert (
        year.counts["killed"]
        and year.counts["notified promoted"]
        and year.counts["notified rejected"]
    )


@pytest.mark.slow
def test_a_year(tmp_path, llama):
    year, kinds = Year(tmp_path, llama, seed=0), [*OF_THE_DATA, *OTHERS, Year.job_killed]
    accidents = [one for one, _ in zip(cycle(kinds), range(144), strict=False)]
    accidents += [Year.nothing] * (364 - len(accidents))
    year.draw.shuffle(accidents)
    live(year, accidents)
    assert all(year.counts[one.__name__] for one in kinds) and year.counts["killed"]
    assert all(year.counts[f"notified {event}"] for event in ("promoted", "rejected", "held"))
    assert year.score(year.served).mean() < year.score(llama).mean() / 10
