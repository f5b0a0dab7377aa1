"""Which jobs a sweep asks for: how many tasks each array has, and how many trials each task."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.cluster import admission, environment, partitions, slurm
from launcher.cluster.scripts import JobRequest
from launcher.config import side_jobs
from launcher.config.schema import Config
from launcher.config.sweep import SweepConfig
from launcher.errors import InputError
from launcher.runs.records import Stage
from launcher.runs.sweep import SweepFolder
from launcher.stages import requests, table

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport

_THROTTLE = 16
"""So many tasks run at once unless the user says otherwise, since others share the cluster."""


@dataclass(frozen=True)
class CheckedTrial:
    config: Config
    report: "CheckReport"


@dataclass(frozen=True)
class Round:
    request: JobRequest
    side_by_side: int


@dataclass
class JobLayout:
    planner: "Planner"
    prepare: JobRequest | None
    rounds: list[Round]
    later: dict[Stage, JobRequest]
    """The winner's stages that have a job of their own."""
    warnings: list[str] = field(default_factory=list)

    @property
    def requests(self) -> dict[str, JobRequest]:
        """In their order."""
        first = {"prepare": self.prepare} if self.prepare else {}
        arrays = {f"round-{n}": one.request for n, one in enumerate(self.rounds, 1)}
        return first | arrays | self.later

    @property
    def size(self) -> int:
        """As Slurm's limits count it."""
        return sum(request.array for request in self.requests.values())

    @property
    def summary(self) -> str:
        parts = ["one job to prepare"] * bool(self.prepare)
        if self.rounds:
            tasks = ", then ".join(str(one.request.array) for one in self.rounds)
            width = max(one.side_by_side for one in self.rounds)
            each = f", each with up to {width} trials side by side" * (width > 1)
            parts.append(f"{tasks} job{'s' * (tasks != '1')} to train{each}")
        parts += [f"one to {stage} the winner" for stage in self.later]
        return "; ".join(parts) or "no job"


@dataclass
class Planner:
    folder: Path
    trials: list[CheckedTrial]
    rounds: list[int]
    """How many trials train in each."""
    settings: SweepConfig
    _warnings: list[str] = field(default_factory=list)
    _fitted: dict[tuple[int, bool], JobRequest] = field(default_factory=dict)

    def layout(self, room: int | None = None) -> JobLayout:
        """The widest that the user's limit on jobs allows. Without `room`, Slurm is asked."""
        inline = side_jobs.is_inline(self.trials[0].config)
        asked = self.settings.trials_per_job
        whole = partitions.memory_of_whole_nodes(self._train.resources) > 0
        width = self._width(asked) if asked or whole else 1
        wanted = self._with(width, self._most_tasks, inline)
        if room is None and wanted.rounds:
            room = admission.room(wanted.rounds[0].request, wanted.size)
        if room is None or wanted.size <= room:
            return self._warned(wanted)
        for one in self._narrower(self._width(asked), inline):
            if one.size <= room:
                return self._warned(
                    one,
                    f"sweep: the cluster lets you queue {room} more job{'s' * (room > 1)}, and "
                    f"this sweep would take {wanted.size}. So it asks for {one.summary}.",
                )
        raise InputError("slurm.qos: You have as many jobs queued as you may. Wait for one to end.")

    def _narrower(self, width: int, inline: bool) -> Iterator[JobLayout]:
        """A task then trains its trials one after another, and at last one task all rounds."""
        for tasks in range(min(math.ceil(max([1, *self.rounds]) / width), self._most_tasks), 0, -1):
            yield self._with(width, tasks, inline)
            if self._may_be_inline:
                yield self._with(width, tasks, True)
        yield self._with(width, 1, self._may_be_inline, one_round=True)

    def _with(
        self, width: int, most_tasks: int, inline: bool, one_round: bool = False
    ) -> JobLayout:
        sizes = self.rounds or [1] * (inline and bool(self._later))
        rounds = []
        for number, size in enumerate([max(sizes)] if one_round and sizes else sizes, 1):
            parallel = self.settings.max_parallel or _THROTTLE * width
            fitting = min(width, parallel)
            tasks = min(math.ceil(size / fitting), most_tasks)
            each = min(math.ceil(size / tasks), fitting)
            throttle = min(parallel // each, tasks)
            request = self._named(self._for_trials(each, inline), f"round-{number}", tasks)
            rounds.append(Round(replace(request, throttle=throttle), each))
        if inline:
            return JobLayout(self, None, rounds, {})
        later = {stage: job for stage, job in self._side_jobs.items() if stage != "prepare"}
        return JobLayout(self, self._side_jobs.get("prepare"), rounds, later)

    def _warned(self, layout: JobLayout, *texts: str) -> JobLayout:
        layout.warnings = list(dict.fromkeys([*self._warnings, *texts]))
        return layout

    @cached_property
    def _most_tasks(self) -> int:
        return max(slurm.settings(environment.cluster_for(self._train.resources)).largest_array, 1)

    @cached_property
    def _stages(self) -> dict[Stage, JobRequest]:
        """An array has one shape, and any trial may win. So each is as large as any trial needs."""
        found: dict[Stage, list[JobRequest]] = {}
        for trial in self.trials:
            for stage in requests.stages(trial.config, trial.report.plan):
                request = requests.request(stage, trial.config, trial.report)
                found.setdefault(stage, []).append(request)
        return {stage: _largest(alike) for stage, alike in found.items()}

    @property
    def _train(self) -> JobRequest:
        return self._stages["train"]

    @property
    def _later(self) -> list[Stage]:
        wanted = (stage for stage in self._stages if stage not in (*table.BEFORE_TRAINING, "train"))
        return [] if self.settings.metric == "none" else sorted(wanted, key=requests.place)

    @property
    def _may_be_inline(self) -> bool:
        on_gpus = any(self._stages[stage].resources.needs_gpus for stage in self._later)
        return self._train.resources.needs_gpus or not on_gpus

    @cached_property
    def _side_jobs(self) -> dict[Stage, JobRequest]:
        first = ["prepare"] if self.rounds and "prepare" in self._stages else []
        return {
            stage: self._named(self._fit(self._stages[stage], stage), stage)
            for stage in (*first, *self._later)
        }

    def _width(self, asked: int | None) -> int:
        """How many trials train side by side in a job: as asked, or as many as a node holds."""
        one, most = self._train, max([1, *self.rounds])
        if one.nodes > 1:
            if asked and asked > 1:
                raise InputError(
                    f"sweep.trials_per_job: a trial has {one.nodes} nodes (slurm.nodes), and only "
                    "trials of one node can share a job."
                )
            return 1
        if not asked and one.resources.needs_gpus and one.resources.gpu_request == "none":
            self._warnings.append(
                "sweep.trials_per_job: this cluster does not count its GPUs, so each job trains "
                "one trial at a time. Set how many fit on a node."
            )
            return 1
        if not admission.takes(one):  # It does not take the estimates.
            one = self._for_trials(1, False)
        if one.resources.needs_gpus:  # No GPU is left idle for the sake of the estimated CPUs.
            one = replace(one, cpus=1)
        counts = range(2, min(asked or most, most) + 1)
        fitting = bisect_left(counts, True, key=lambda n: not admission.takes(_times(one, n))) + 1
        if asked and fitting <= len(counts):
            raise InputError(
                f"sweep.trials_per_job: the cluster takes a job with the GPUs, CPUs and memory of "
                f"{fitting} trial{'s' * (fitting > 1)} at most, and not of {asked}."
            )
        return fitting

    def _for_trials(self, count: int, inline: bool) -> JobRequest:
        if (count, inline) not in self._fitted:
            request = _times(self._train, count)
            if inline:
                memory = max(self._stages[stage].memory or 0 for stage in self._stages)
                request = replace(request, memory=max(request.memory or 0, memory))
            if count > 1 and request.cpus:
                fewer = (replace(request, cpus=cpus) for cpus in range(request.cpus, 0, -1))
                request = next(filter(admission.takes, fewer), request)
            self._fitted[count, inline] = self._fit(request, "train")
        return self._fitted[count, inline]

    def _fit(self, request: JobRequest, name: str) -> JobRequest:
        request, said = admission.fitted(request, name)
        self._warnings += [*said, *admission.gpu_build_warnings(request.resources)]
        return request

    def _named(self, request: JobRequest, name: str, tasks: int = 1) -> JobRequest:
        log = SweepFolder(self.folder).logs / f"job-{'%A_%a' if tasks > 1 else '%j'}.log"
        return replace(request, name=f"{self.folder.name}-{name}", log=log, array=tasks)


def _largest(alike: list[JobRequest]) -> JobRequest:
    """Trials differ in no key of `slurm:`, but they may in what follows from their other keys."""
    most = max(alike, key=lambda one: (one.resources.gpus_per_node, one.resources.time or 0))
    return replace(
        most,
        tasks_per_node=max(one.tasks_per_node for one in alike),
        memory=max(one.memory or 0 for one in alike) or None,
    )


def _times(request: JobRequest, count: int) -> JobRequest:
    asked = request.resources
    sizes = {"gpus_per_node": asked.gpus_per_node * count}
    if asked.memory:
        sizes["memory"] = asked.memory * count
    return replace(
        request,
        resources=asked.model_copy(update=sizes),
        tasks_per_node=request.tasks_per_node * count,
        memory=request.memory and request.memory * count,
    )
