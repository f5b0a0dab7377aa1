"""What an evaluation runs on: one rank, with one model at a time."""

from launcher.artifacts import quantization
from launcher.cluster import topology
from launcher.config import side_jobs
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import AdapterConfig, Config
from launcher.config.series import EvaluateConfig
from launcher.config.slurm import Resources
from launcher.errors import InputError
from launcher.runs.plan import Plan, Strategy
from launcher.sizing.memory import gpu_memory, host_memory

_ROOM_FOR_WEIGHTS = 0.75
"""The share of a GPU that the base may fill. A larger one stays in the host's memory."""


def require_something_to_measure(config: Config) -> None:
    if not (config.holds_out or (config.evaluate and config.evaluate.command)):
        raise InputError("evaluate: the run has no held-out rows. Give some with data.eval=FILE.")


def on_one_rank(config: Config) -> Config:
    settings, slurm = config.evaluate or EvaluateConfig(), config.slurm
    if slurm:
        gpus = side_jobs.evaluation_gpus(config)
        sizes = {"nodes": 1, "gpus_per_node": gpus, "time": settings.time or slurm.time}
        slurm = slurm.model_copy(update=sizes)
    engine = config.engine.model_copy(update={"ranks_per_node": 1})
    return config.model_copy(update={"slurm": slurm, "engine": engine})


def resources(config: Config) -> Resources:
    return side_jobs.of_evaluation(config)


def unquantized(config: Config) -> Config:
    """As a merged model is served."""
    return config.model_copy(update={"model": config.model.model_copy(update={"quantize": None})})


def in_float32(config: Config) -> Config:
    return config.model_copy(update={"model": config.model.model_copy(update={"dtype": "float32"})})


def frozen(config: Config, plan: Plan) -> tuple[Config, Plan]:
    """A whole model is scored under a fresh adapter, so that no engine makes ready to train it."""
    if not config.full:
        return config, plan
    size = plan.size.model_copy(update={"trainable": 0})
    return config.model_copy(update={"adapter": AdapterConfig()}), plan.model_copy(
        update={"size": size}
    )


def engine(config: Config, plan: Plan, device_memory: int | None) -> EngineRequest:
    size = plan.size.parameters * (4 if config.model.dtype == "float32" else 2)
    quantized = quantization.held(config, plan.model)
    if device_memory and not quantized and size > _ROOM_FOR_WEIGHTS * device_memory:
        return EngineRequest(
            kind="deepspeed", offload_parameters=True, activation_checkpointing=False
        )
    return EngineRequest(kind="ddp", activation_checkpointing=False)


def memory(config: Config, plan: Plan) -> int:
    """Bytes of host memory. A GPU of unknown size is taken for a small one."""
    config, plan = frozen(on_one_rank(config), plan)
    if config.merges:
        size = plan.size.model_copy(update={"stored_quantized": None})
        config, plan = unquantized(config), plan.model_copy(update={"size": size})
    if config.merge and config.merge.dtype in ("auto", "float32"):
        config = in_float32(config)  # The result may be stored so.
    rank = topology.planned(config)
    request = engine(config, plan, (gpu_memory(config) or 24 * 2**30) if rank.gpus else None)
    longest = max(plan.longest, (config.data.max_length or 1024) * config.task.sequences_together)
    choice = Strategy(
        engine=request, token_budget=longest, activation_checkpointing=True, reason=""
    )
    return host_memory(config, plan.size, rank, choice, longest)
