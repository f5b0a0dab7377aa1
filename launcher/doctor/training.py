"""Training the tiny model under each engine and merging it, by the code that a run goes through."""

from functools import cached_property, partial

import torch

from launcher.checks.plan import check
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import Config
from launcher.distributed.control import Control
from launcher.distributed.main_rank import on_main
from launcher.distributed.world import World
from launcher.doctor import reference, turns
from launcher.doctor.folder import Scratch
from launcher.doctor.report import ENGINES, Diagnosis, failed, listed, ok, warning
from launcher.errors import RunError
from launcher.merging import report as merge_report
from launcher.merging.stage import merge_run
from launcher.runs import metrics, warnings
from launcher.runs.folder import RunFolder, Setup
from launcher.runs.records import StageRecord, Submission
from launcher.stages import worker

_REQUESTS = {
    "ddp": EngineRequest(kind="ddp"),
    "fsdp": EngineRequest(kind="fsdp"),
    # DeepSpeed would keep tensors as small as these whole, and so never gather one.
    "zero3": EngineRequest(
        kind="deepspeed", deepspeed={"zero_optimization": {"stage3_param_persistence_threshold": 0}}
    ),
}
_KERNELS = {"lora": "LoRA", "mlp": "gated MLP", "rms_norm": "RMSNorm", "rope": "RoPE"}
"""Those that the tiny model should get, by their names in `engine.kernels`."""
_WRONG = (
    "Do not train here with this engine. Try other nodes or another build of torch, remove "
    "settings that change arithmetic (TF32), and report it with `doctor --json`."
)


def compared(name: str, found: reference.Curve, expected: reference.Curve, dtype: str) -> Diagnosis:
    """In half precision, as near as a few roundings allow."""
    step = torch.finfo(getattr(torch, dtype)).eps
    tolerance, norm_tolerance = (2e-5, 1e-3) if dtype == "float32" else (step, 10 * step)

    def distance(ours: list[float], theirs: list[float]) -> float:
        ratios = torch.tensor(ours, dtype=torch.float64) / torch.tensor(theirs, dtype=torch.float64)
        return (ratios - 1).abs().nan_to_num(1.0, 1.0).max().item()

    loss = distance([*found.losses, found.final_loss], [*expected.losses, expected.final_loss])
    norm = distance(found.grad_norms, expected.grad_norms)
    figures = {"dtype": dtype, "loss_difference": loss, "grad_norm_difference": norm}
    if loss > tolerance or norm > norm_tolerance:
        message = (
            f"In {dtype}, the loss differs from plain PEFT's by {loss:.1e} and the gradient's norm "
            f"by {norm:.1e}, where {tolerance:.1e} and {norm_tolerance:.1e} are allowed."
        )
        return failed(name, message, _WRONG, **figures)
    message = (
        f"{len(found.losses)} steps in {dtype} take the loss from {found.losses[0]:.3f} to "
        f"{found.final_loss:.3f}, within {loss:.0e} of plain PEFT's."
    )
    return ok(name, message, **figures)


class TrainingTrial:
    def __init__(self, scratch: Scratch, config: Config, world: World, control: Control) -> None:
        self.scratch, self.world, self.control = scratch, world, control
        train = config.train.model_copy(update={"batch_size": max(8, 2 * world.size)})
        # With `slurm`, the checks would try to enter the container that they are in.
        self.config = config.model_copy(update={"train": train, "slurm": None})

    def examine(self) -> None:
        take = partial(turns.take, self.scratch, self.world)
        take("model", partial(on_main, self.world, self._model))
        for engine in ENGINES:
            take(engine, partial(self._train, engine))
        take("kernels", partial(on_main, self.world, self._kernels))
        take("merge", partial(on_main, self.world, self._merge))

    def _run(self, engine: str) -> RunFolder:
        return RunFolder(self.scratch.path / engine)

    @cached_property
    def _expected(self) -> reference.Curve:
        return reference.train(self.config)

    def _model(self) -> Diagnosis:
        reference.write_inputs(self.config)
        config = self.config.model_copy(update={"output": self._run(ENGINES[0]).path})
        plan = check(config, topology=self.world.topology).plan
        for engine, request in _REQUESTS.items():
            run = self._run(engine)
            own = config.model_copy(update={"output": run.path})
            run.store(own, plan.model_copy(update={"engine": request}))
            run.write("submission", Submission(stages=["train", "merge"]))
            warnings.store(run)
        assert self._expected  # before an engine has changed anything in torch
        return ok(
            "model",
            f"A random Llama of {plan.size.parameters:,} parameters and "
            f"{config.train.batch_size} rows pass the checks of a run.",
        )

    def _train(self, engine: str) -> Diagnosis:
        run = self._run(engine)
        try:
            if not worker.train(run, self.world, self.control):
                raise RunError("Training was told to stop.")
        finally:
            self.control.training = False
        return on_main(self.world, partial(self._verdict, engine))

    def _setup(self, engine: str) -> Setup:
        setup = self._run(engine).read("setup", Setup)
        assert setup
        return setup

    def _verdict(self, engine: str) -> Diagnosis:
        run = self._run(engine)
        steps = [line for line in metrics.read(run.metrics) if "loss" in line]
        found = reference.Curve(
            losses=[line["loss"] for line in steps],
            grad_norms=[line["grad_norm"] for line in steps],
            final_loss=reference.loss_with(self.config, run.adapter),
        )
        return compared(engine, found, self._expected, self._setup(engine).dtype)

    def _kernels(self) -> Diagnosis:
        setup = self._setup("ddp")
        on = setup.kernels or []
        verdicts = {f"fused {title}": name in on for name, title in _KERNELS.items()}
        attention = listed(setup.attention or ["torch's attention"])
        packed = bool(setup.batching and setup.batching.mode == "packed")
        verdicts[f"packing with {attention}"] = packed
        admitted = [name for name, verdict in verdicts.items() if verdict]
        refused = [name for name in verdicts if name not in admitted]
        said = dict.fromkeys(text for e in ENGINES for text in warnings.of_stages(self._run(e)))
        message = f"Admitted: {listed(admitted)}."
        if not (refused or said):
            return ok("kernels", message, admitted=admitted, refused=refused)
        return warning(
            "kernels",
            " ".join([message, *[f"Not admitted: {listed(refused)}."] * bool(refused), *said]),
            "Runs give the right result without them, but more slowly. Report it with "
            "`doctor --json`.",
            admitted=admitted,
            refused=refused,
        )

    def _merge(self) -> Diagnosis:
        run = self._run("ddp")
        run.write("train", StageRecord(state="completed"))
        merge_run(run)
        report = merge_report.read_complete(run.merged)
        if not (report and report.logits):
            raise RunError("The merged model was not compared with plain PEFT.")
        message = f"{report.changed} tensors changed, with {report.logits.summary()}."
        return ok("merge", message, logit_difference=report.logits.difference)
