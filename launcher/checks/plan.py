"""Everything that can be found out before the queue: the cheapest checks first, torch last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from launcher import imports, install
from launcher.artifacts import hub, kinds, quantization
from launcher.artifacts.files import read_settings, weight_files
from launcher.artifacts.pinned import PinnedModel
from launcher.checks import base, disk, services, speed
from launcher.checks.problems import Problems
from launcher.checks.report import CheckReport, Lora, plan_warnings, schedule_in_words
from launcher.checks.shared import Shared, inputs, shape, site
from launcher.cluster import gpus, prefix
from launcher.cluster.admission import check_request
from launcher.cluster.bfloat16 import bfloat16_warnings
from launcher.cluster.topology import planned
from launcher.compat import needless
from launcher.config import series_rules
from launcher.config.engine_file import engine_request
from launcher.config.engine_request import EngineRequest
from launcher.config.marks import still_marked
from launcher.config.schema import Config
from launcher.data import cache_key, rows, sources
from launcher.data.batches import total_steps
from launcher.data.cache import FORMAT, Prepared
from launcher.data.prepare import Summary, summarize
from launcher.errors import InputError
from launcher.evaluation.needs import require_something_to_measure
from launcher.exporting import needs as export_needs
from launcher.exporting.stage import is_done as is_exported
from launcher.federated import checks as federation
from launcher.mining import needs as mining
from launcher.runs.folder import RunFolder
from launcher.runs.plan import PinnedData, Plan, Topology
from launcher.runs.size import ModelSize
from launcher.sizing import memory, strategy
from launcher.training import callbacks
from launcher.version import __version__

_OLD_TOKENS = (
    "This run keeps the tokens that it began with. An earlier launcher made them, which read some "
    "rows differently (see CHANGELOG.md). --restart trains anew, on the rows as they are read now."
)
_END_TOKEN = (
    "The base never learnt the token that ends a turn (id {}), so its rows are trained too. "
    "Otherwise the tuned model might never stop."
)
_WHERE_TORCH_IS = {
    True: "Name a Python that has the whole launcher, as in slurm.python: [apptainer, exec, --nv, "
    "IMAGE, python], or install it here (`pip install .`).",
    False: "Without a `slurm:` section the run would train here. Add one with slurm.python, or "
    "install the whole launcher (`pip install .`).",
}


@dataclass(frozen=True)
class Request:
    """A run to check. See `check`."""

    config: Config
    topology: Topology | None = None
    earlier: Plan | None = None
    older: bool = False


Place = Callable[[str], str] | None
Outcome = CheckReport | InputError
_Seen = tuple[CheckReport, prefix.Sights] | InputError
Result = TypeVar("Result")


def check(
    config: Config,
    *,
    topology: Topology | None = None,
    place: Place = None,
    earlier: Plan | None = None,
    older: bool = False,
) -> CheckReport:
    """`topology` is given inside an allocation, and `earlier` for a run that is being resumed.

    `older` says that the first release began the run or its series, which keeps its defaults.
    """
    [outcome] = check_all([Request(config, topology, earlier, older)], [place])
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def check_all(requests: Sequence[Request], places: Sequence[Place]) -> list[Outcome]:
    """Runs with one `slurm:` section, such as a sweep's. What they share is looked at once."""
    shared, first = Shared(), requests[0]
    problems = [Problems(place) for place in places]
    begun = [
        _caught(partial(_check_site, request, own, shared))
        for request, own in zip(requests, problems, strict=True)
    ]
    going = {n: one for n, one in enumerate(begun) if not isinstance(one, InputError)}
    said: list[str] = []

    def here() -> list[_Seen]:
        def rest(number: int) -> tuple[CheckReport, prefix.Sights]:
            return _check_inputs(going[number].request, problems[number], shared), {}

        return [_caught(partial(rest, number)) for number in going]

    found: list[_Seen] = []
    with problems[0].gathered():
        paths = {p: key for one in requests for p, key in prefix.paths_of(one.config).items()}
        if going:
            found = prefix.call(
                first.config.slurm,
                partial(_check_all_inside, list(going.values())),
                "checking the run",
                paths,
                said.append,
                here=here,
                in_allocation=not (first.config.slurm and not first.topology),
            )
    if going and not found:
        problems[0].stop_if_any()
    ended = iter(found)
    return [
        one
        if isinstance(one, InputError)
        else _caught(partial(_conclude, one, next(ended), own, said))
        for one, own in zip(begun, problems, strict=True)
    ]


@dataclass(frozen=True)
class _Begun:
    request: Request
    """With its topology, unless that is among its problems."""
    queued: bool
    theirs: list[str]
    """The trackers that are installed only behind `slurm.python`."""
    warnings: list[str]


def _caught(work: Callable[[], Result]) -> Result | InputError:
    try:
        return work()
    except InputError as error:
        return error


def _check_site(request: Request, problems: Problems, shared: Shared) -> _Begun:
    """All that needs Slurm's commands, and nothing that needs the job's libraries."""
    config, topology, warnings = request.config, request.topology, []
    queued, is_own = bool(config.slurm and not topology), prefix.is_own(config.slurm)
    # A tracker runs beside the supervisor if its package is there.
    theirs = [] if is_own else install.missing(tuple(config.trackers.names))
    with problems.gathered():
        disk.require_writable(config.output)
    with problems.gathered():
        ours = [name for name in config.trackers.names if name not in theirs]
        warnings += services.check(config, queued, ours)
    with problems.gathered():
        if queued:
            shared.once("request", (site(config), config.full), partial(check_request, config))
        topology = topology or shared.once("topology", site(config), partial(planned, config))
        merge = config.merge if config.merges else None
        if merge and merge.device != "cpu" and not (config.slurm or topology.gpus):
            problems.add([f"merge.device: is {merge.device}, but there is no GPU here."])
    if is_own:
        with problems.gathered():
            install.require("Checking a run", _WHERE_TORCH_IS[bool(config.slurm)])
        if install.missing():
            problems.stop_if_any()
    else:
        problems.stop_if_any()  # Nothing of the user's is started on a config with mistakes.
    return _Begun(replace(request, topology=topology), queued, theirs, warnings)


def _conclude(begun: _Begun, found: _Seen, problems: Problems, said: list[str]) -> CheckReport:
    if isinstance(found, InputError):
        # Those that were found in this process have their places.
        raise found if problems.found else InputError(*map(problems.placed, found.problems))
    report, seen = found
    needed = _needed_by_nodes(begun.request.config, report.plan)
    names = {path: name for name, paths in needed.items() for path in paths}
    problems.add(prefix.only_inside(names[path], path) for path, _ in prefix.unseen(seen))
    problems.stop_if_any()
    marked = still_marked(begun.request.config, problems.place)
    report.warnings[:0] = [*marked, *begun.warnings, *said]
    if begun.queued or report.topology.nodes > 1:
        report.warnings += disk.unshared(needed)
    report.warnings = [problems.placed(warning) for warning in dict.fromkeys(report.warnings)]
    return report


def _check_all_inside(runs: list[_Begun]) -> list[_Seen]:
    shared = Shared()
    return [_caught(partial(_check_inside, begun, shared)) for begun in runs]


def _check_inside(begun: _Begun, shared: Shared) -> tuple[CheckReport, prefix.Sights]:
    """In the Python of `slurm.python`. It also says what the plan's paths are there."""
    config, problems, warnings = begun.request.config, Problems(None), []
    with problems.gathered():
        disk.require_writable(config.output)
    with problems.gathered():
        warnings += services.check(config, begun.queued, begun.theirs)
    build = gpus.torch_build()
    if config.slurm and config.slurm.gpus_per_node:
        problems.add(filter(None, [gpus.lacking_kernels(config.slurm.gpu_type, build)]))
        if not (build.get("cuda") or build.get("hip")):
            warnings.append(
                f"slurm.python: has torch {build['__version__']}, which is built without support "
                "for GPUs. Unless a compute node gets another build, the job will fail."
            )
    report = _check_inputs(begun.request, problems, shared)
    report.warnings += warnings
    needed = _needed_by_nodes(config, report.plan).values()
    return report, prefix.sights(path for paths in needed for path in paths)


def _check_inputs(request: Request, problems: Problems, shared: Shared) -> CheckReport:
    """All that needs the job's libraries, and nothing that needs Slurm's commands."""
    config, topology = request.config, request.topology
    earlier, older = request.earlier, request.older
    pinned = earlier and (earlier.model.revision, earlier.init_from, earlier.data.commits)

    def once(what: str, find: Callable[[], Result], *more: object) -> Result:
        return shared.once(what, (inputs(config), pinned, more), find)

    warnings = list(once("bfloat16", lambda: list(bfloat16_warnings(config)), site(config)))
    with problems.gathered():
        engine, said = engine_request(config)
        warnings += said
        problems.add(base.quantization_problems(config, engine))
    if config.task.is_custom:
        problems.stop_if_any()  # rather than keep them waiting for what their file imports
        with problems.gathered():
            conflicts = series_rules.gate_conflicts(config, config.task.measured(config))
            problems.add(f"{keys[0]}: {problem}" for keys, problem in conflicts)
        problems.stop_if_any()
    with problems.gathered():  # Whether the tools are there. They are tried on the model later.
        if not (config.export and is_exported(RunFolder(config.output), config)):
            export_needs.check(config, config.export, None, bool(config.slurm))
    if sources.takes_time(config):
        problems.stop_if_any()  # rather than keep them waiting for a download, or for `datasets`
    with problems.gathered():
        located = once("files", partial(sources.locate, config, earlier.data if earlier else None))
        begun_on = _tokens_of_a_release(config, earlier, located)
        check_rows = partial(rows.check_rows, config, located)
        warnings += [_OLD_TOKENS] if begun_on else once("rows", check_rows)
        if config.evaluate:
            require_something_to_measure(config)
    if not all(
        Path(name).is_absolute() for name in (config.model.name, config.adapter.init_from) if name
    ):
        problems.stop_if_any()  # rather than keep them waiting for the hub
    with problems.gathered():
        init_from = once("adapter", partial(_pin_adapter, config, earlier))
    with problems.gathered():
        others = earlier.other_models if earlier else None
        other_models = once("other models", partial(hub.pin_others, config, others))
    with problems.gathered():
        kept = earlier.model if earlier else None
        model = once("model", partial(hub.pin_base, config, earlier=kept))
        problems.add(base.model_problems(config, model))
    problems.stop_if_any()
    assert topology
    with problems.gathered():
        head = once("head", partial(config.task.head, config, model, located, init_from))
        model = model.model_copy(update={"head": head})
    problems.stop_if_any()
    data = once(
        "key", lambda: cache_key.pin(config, model, located, None if begun_on else init_from)
    )
    data = data.model_copy(update={"cache": begun_on or data.cache})
    if not Prepared.exists(data.cache):
        with problems.gathered():
            disk.require_writable(data.cache.parent, "data.cache")
            # A token takes five bytes there, and stands for about four of text.
            disk.require_room(data.cache, sources.text_size(data.inputs) * 5 // 4, "data.cache")
        problems.stop_if_any()

    with imports.quickly():
        needless.import_transformers()
        from launcher.checks import dry_run, end_token, exports, lineage, skeleton, tokenized, zero
        from launcher.checks.size import counted
        from launcher.models.adapters import peft_config
        from launcher.models.flops import model_flops
        from launcher.models.kernels.custom import users_kernels

    begun = earlier if earlier and _has_begun(config) else None
    new_token_ids: list[int] = []
    with problems.gathered():
        summary = once("summary", partial(summarize, config, model, data))
        new_token_ids = summary.new_token_ids
    with problems.gathered():
        targets = begun.targets if begun and not hub.differ(begun.model, model) else None
        # The dry run may be that of another alpha.
        adapter = None if config.full else peft_config(config, init_from)
        form: tuple[object, ...] = shape(config), pinned, new_token_ids, repr(head)
        examine = partial(dry_run.examine, config, model, init_from, new_token_ids, targets, older)
        found = shared.once("dry run", form, examine)
        if targets and targets != found.targets:
            form = (*form, targets)
            found = shared.once("dry run", form, examine)
        adapted, size = found.adapted, found.size
    with problems.gathered():
        zero.require_valid_tuning(engine)
    with problems.gathered():
        callbacks.load(config)
    with problems.gathered():
        users_kernels(config)
    problems.stop_if_any()
    with problems.gathered():
        vocabulary = max(size.vocabulary, summary.vocabulary)
        once("code", partial(config.task.try_user_code, config, model, data, vocabulary))
    problems.stop_if_any()

    plan = Plan(
        launcher_version=__version__,
        model=model,
        init_from=init_from,
        other_models=other_models,
        data=data,
        engine=engine,
        size=size,
        targets=found.targets,
        batching=found.batching,
        topology=topology,
        longest=_longest(config, model, summary),
        defaults=1 if older else 2,
    )

    with problems.gathered():
        if config.task.mining:
            once("mining", partial(mining.require_usable, config, plan))
    problems.stop_if_any()

    def count() -> ModelSize:
        given = form, site(config), plan.longest, plan.end_tokens
        size = shared.once("size", given, partial(counted, config, plan, topology, adapted))
        return size.model_copy(update={"beside": _held_beside(config, other_models)})

    plan.size = count()
    warnings += summary.warnings + found.warnings

    def sized() -> CheckReport:
        report = _report(config, plan, topology, summary.model_copy(deep=True), list(warnings))
        if config.federated:
            with problems.gathered():
                _add_rounds(config, report, adapted.active_peft_config)
        report.lora, report.schedule = Lora.of(adapter), schedule_in_words(config, report.steps)
        with problems.gathered():
            strategy.require_possible(config, plan, topology, report.choice, report.device_memory)
        with problems.gathered():
            disk.require_room(config.output, output_size(config, plan, topology))
        problems.stop_if_any()
        if summary.exact and not begun:
            with problems.gathered():
                tokenized.require_trainable(config, plan, topology)
        problems.stop_if_any()
        return report

    warnings_of_tools: list[str] = []
    # The weights come last, so that nobody waits for a download only to be refused.
    report = sized()
    with problems.gathered():
        if model.revision:
            once("weights", partial(hub.pin_base, config, weights=True, earlier=model))
        problems.add(once("stored", lambda: list(base.stored_problems(config, model))))
    problems.stop_if_any()
    with problems.gathered():
        if config.export and not (begun and is_exported(RunFolder(config.output), config)):
            tools = partial(
                export_needs.check, config, config.export, model.path, bool(config.slurm)
            )
            warnings_of_tools = once("converter", tools, site(config))
    with problems.gathered():
        if init_from and not (begun or config.adapter.allow_other_base):
            once("lineage", partial(lineage.require_same_base, init_from, model))
        if begun:
            plan.end_tokens = begun.end_tokens
        elif config.model.train_end_token:
            unlearnt = partial(end_token.unlearnt, config, model, adapted, summary.stop_token_ids)
            plan.end_tokens = once("end token", unlearnt, form)
        if plan.end_tokens:
            tokens = new_token_ids, plan.end_tokens
            adapted, plan.size = shared.once(
                "skeleton",
                (form, tokens),
                lambda: skeleton.adapted_skeleton(config, model, init_from, *tokens, plan.targets),
            )
    problems.stop_if_any()
    if plan.end_tokens:
        plan.size = count()
        report = sized()
        report.data.notes.append(_END_TOKEN.format(", ".join(map(str, plan.end_tokens))))

    with problems.gathered():
        exports.require_servable(config, plan, adapted)
    problems.stop_if_any()
    with problems.gathered():
        report.warnings += once("task", partial(config.task.warnings, config, plan), config.task)
    problems.stop_if_any()
    report.warnings += warnings_of_tools
    report.run_time = speed.run_time(
        config, plan.size, model_flops(adapted), summary, report.steps, topology, report.choice
    )
    report.warnings += plan_warnings(config, report)
    return report


def _held_beside(config: Config, models: dict[str, PinnedModel]) -> int:
    """About how many parameters they have, if the ranks load them."""
    return sum(
        path.stat().st_size // (4 if read_settings(one.path).get("dtype") == "float32" else 2)
        for one in models.values()
        for path in weight_files(one.path)
        if config.task.holds_other_models
    )


def _has_begun(config: Config) -> bool:
    run = RunFolder(config.output)
    return bool(run.saved_step() or run.result.exists())


def _longest(config: Config, model: PinnedModel, data: Summary) -> int:
    if config.task.mining:  # Its rows have yet to get their negatives.
        most = min(kinds.max_length(config, model), 2 * data.longest)
        return max(most * config.task.sequences_together, data.longest)
    if data.exact:
        return data.longest
    allowed = kinds.max_length(config, model) * config.task.sequences_together
    guess = allowed if config.data.max_length else min(allowed, 2 * data.longest)
    return max(guess, data.longest)  # A user's task does not say how many sequences a row has.


def _tokens_of_a_release(config: Config, earlier: Plan | None, data: PinnedData) -> Path | None:
    """Those that an earlier release began this run on. Others would change it in mid-course."""
    if not (earlier and _has_begun(config)):
        return None
    old = earlier.data
    same = [file.fingerprint for file in old.files] == [file.fingerprint for file in data.files]
    if same and Prepared.exists(old.cache) and Prepared(old.cache).format < FORMAT:
        return old.cache
    return None


def _pin_adapter(config: Config, earlier: Plan | None) -> PinnedModel | None:
    if not (name := config.adapter.init_from):
        return None
    kept = earlier.init_from if earlier else None
    return hub.pin(name, adapter=True, key="adapter.init_from", earlier=kept)


def _report(
    config: Config, plan: Plan, topology: Topology, data: Summary, warnings: list[str]
) -> CheckReport:
    device_memory = memory.gpu_memory(config) if topology.gpus else None
    longest = plan.longest
    choice = strategy.choose(config, plan, topology, device_memory, longest)
    engines = [EngineRequest(kind="ddp")]
    held = quantization.held(config, plan.model)
    if held != "int8":
        engines.append(EngineRequest(kind="fsdp"))
    if not held:
        engines.append(EngineRequest(kind="deepspeed"))
    estimates = {
        strategy.engine_name(engine): memory.estimate(
            config, plan.size, topology, choice.model_copy(update={"engine": engine}), longest
        ).total
        for engine in [*engines, choice.engine]
    }
    return CheckReport(
        plan=plan,
        topology=topology,
        data=data,
        steps=total_steps(config.train, data.examples),
        global_batch_size=config.train.batch_size,
        learning_rate=config.train.learning_rate,
        choice=choice,
        device_memory=device_memory,
        estimates=estimates,
        host_memory=strategy.host_request(config, plan, topology, choice, device_memory),
        warnings=warnings,
    )


def _add_rounds(config: Config, report: CheckReport, adapter: object) -> None:
    clients = federation.expected_clients(config, report.plan.data, report.data.examples)
    federation.require_suitable(config, adapter, clients)
    report.steps, line = federation.summary(config, clients)
    report.data.notes.insert(0, line)
    at_once = report.topology.ranks if report.choice.engine.kind == "ddp" else 1
    report.warnings += federation.plan_warnings(config, report.plan, clients, at_once)


def output_size(config: Config, plan: Plan, topology: Topology) -> int:
    # The kept ones, the best one and the one being written; each holds Adam's two moments too.
    checkpoints = (config.train.keep_checkpoints + 2) * 12 * plan.size.trainable
    checkpoints += federation.stored_size(config, plan) if config.federated else 0
    merged = 0
    if config.merge and config.merges:
        stored, dtype = read_settings(plan.model.path), config.merge.dtype
        if dtype == "auto" and memory.value_bytes(config, topology) == 4:
            dtype = "float32"
        elif dtype == "auto":
            dtype = stored.get("dtype") or stored.get("torch_dtype") or dtype
        merged = plan.size.parameters * (4 if dtype == "float32" else 2)
    merged += export_needs.disk(config.export, plan)
    return checkpoints + 4 * (1 + config.adapter.save_bin) * plan.size.trainable + merged


def _needed_by_nodes(config: Config, plan: Plan) -> dict[str, list[Path]]:
    in_a_job = sources.is_large(plan.data) or config.task.mining
    return {
        "the output": [config.output],
        "the model": [plan.model.path],
        "the first adapter": [plan.init_from.path] if plan.init_from else [],
        **{f"the model of {key}": [one.path] for key, one in plan.other_models.items()},
        "the data": [file.path for file in plan.data.inputs] if in_a_job else [],
        "the data cache": [plan.data.cache.parent],
    }
