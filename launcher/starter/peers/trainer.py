"""The settings that both peers hand to transformers' Trainer, or to PEFT."""

import json
import math
import os
import re
from contextlib import suppress
from typing import Any

from launcher.config import tree
from launcher.errors import InputError
from launcher.starter.peers.experiment import Experiment
from launcher.starter.peers.settings import PeerConfig, Reasons

NO_IMAGES = "The launcher lacks training on images, audio and video, and refuses rows with them."

NEEDLESS: Reasons = {
    "Every step is logged, and `report` draws the curves.": (
        "logging_* log_level disable_tqdm plot_loss include_*tokens_* include_tkps debug"
    ),
    "The launcher chooses micro-batches that fit the device.": (
        "per_device_eval_batch_size eval_batch_size auto_find_batch_size eval_accumulation_steps"
    ),
    "Activations are recomputed as far as memory requires.": (
        "*gradient_checkpointing* use_reentrant_gc use_unsloth_gc selective_checkpointing "
        "activation_offloading layer_offloading tiled_mlp* enable_activation_checkpointing"
    ),
    "The launcher chooses the attention and the fused kernels.": (
        "attn_implementation flash_at* *_attention torch_compile* *liger* use_unsloth tf32 "
        "*_kernel *_kernels kernel_config"
    ),
    "Rows are tokenized once, into the launcher's own cache.": (
        "dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor "
        "dataloader_persistent_workers remove_unused_columns"
    ),
    "The launcher starts and connects the ranks.": "ddp ddp_* local_rank fsdp_* use_ray ray_*",
    "The launcher loads the model without a second copy.": "low_cpu_mem_usage device_map",
    "Checkpoints are safetensors files, and can always be resumed from.": (
        "save_only_model save_safetensors overwrite_output_dir save_first_step"
    ),
    "A secret is not copied. The launcher reads HF_TOKEN and the trackers' own variables.": (
        "*hub_token hf_token token hf_use_auth_token *_api_key"
    ),
}
LACKING: Reasons = {
    "It is never turned on for you. Set model.trust_remote_code if `check` asks for it and you "
    "trust the model's code.": "trust_remote_code",
    "The launcher cannot read their checkpoints. adapter.init_from starts from the adapter in "
    "one, and `submit` resumes the launcher's own.": "resume_from_checkpoint",
    "Upload the result afterwards, with `launcher push`.": "push_to_hub hub_* export_hub_model_id",
    "The launcher lacks NEFTune.": "neftune_noise_alpha",
    "The launcher lacks FP8 training.": "fp8 fp8_*",
    "The launcher lacks label smoothing.": "label_smoothing_factor",
    "A step's rows are drawn at random, and none is left over.": (
        "group_by_length dataloader_drop_last"
    ),
    "The trackers are TensorBoard, W&B and MLflow.": (
        "use_swanlab swanlab_* use_comet comet_* use_trackio trackio_* use_otel_metrics otel_*"
    ),
    "The best step is the one with the lowest evaluation loss.": (
        "metric_for_best_model greater_is_better"
    ),
    "The optimizer is AdamW, with no further options.": "optim_args optim_target_modules",
    "The launcher lacks tensor, context, pipeline and expert parallelism. engine.type shards "
    "the weights.": "*_parallel_size sequence_parallel* cp_size cp_mode",
}

_SCHEDULES = {
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
_ADAMW = re.compile(r"(paged_)?adamw(_(torch|hf|apex|bnb|npu|fused|xla|32bit|8bit|4bit|fp8))*")
_TRACKERS = ("tensorboard", "wandb", "mlflow")


def output(run: Experiment, default: str) -> None:
    name = run.theirs.text("output_dir", default)
    with suppress(OSError, ValueError):
        if any((run.folder / os.path.expanduser(name)).iterdir()):  # noqa: PTH111
            comment = "beside their folder, which is in use"
            run.put("output", f"{name.rstrip('/')}-launcher", "output_dir", comment=comment)
            return
    run.put("output", name, "output_dir")


def model(run: Experiment, name: str, revision: str) -> None:
    theirs = run.theirs
    if not theirs.has(name):
        run.leave_open("model.name", f"The imported config has no {name}.")
        return
    run.put("model.name", run.located(theirs.text(name)), name)
    if run.find(theirs.text(name)) or theirs.text(revision) == "main":
        theirs.needless("The model is a folder, or this is the default.", revision)
    elif theirs.has(revision):
        run.put("model.revision", theirs.text(revision), revision)


def precision(run: Experiment, dtypes: dict[str, str]) -> None:
    """`dtypes` has what each of their switches stands for. The first that is on counts."""
    theirs = run.theirs
    for key, dtype in dtypes.items():
        if theirs.on(key) and theirs.word(key) != "auto":
            run.put("model.dtype", run.value("model.dtype") or dtype, key)
    theirs.needless("model.dtype is bfloat16 by default, where the GPU has it.", *dtypes)


def optional(run: Experiment, names: dict[str, str], of: PeerConfig | None = None) -> None:
    """Carry over values as they are, where leaving one out means the same on both sides."""
    of = of or run.theirs
    for key, ours in names.items():
        if of.get(key) is False:
            of.needless("It is off.", key)
        elif of.has(key):
            run.put(ours, of.get(key), key, of=of)


def targets(run: Experiment, key: str, of: PeerConfig | None = None) -> None:
    """LLaMA-Factory's form: names with commas between them, or `all`."""
    of = of or run.theirs
    if (names := of.names(key)) in ([], ["all"]):
        of.carry("adapter.target_modules, which is all linear layers by default", key)
    else:
        run.put("adapter.target_modules", names, key, of=of)


def held_out(run: Experiment, key: str) -> None:
    theirs, size = run.theirs, run.theirs.number(key)
    if run.value("data.eval") or not size:
        theirs.needless("No rows are split off.", key)
    else:
        run.put("data.eval_size", size if size < 1 else int(size), key)


def length(run: Experiment, epochs: str, default: float) -> None:
    theirs = run.theirs
    if theirs.text("max_steps").startswith("-") or not theirs.count("max_steps"):
        theirs.needless("It is off.", "max_steps")
        number = theirs.number(epochs, default)
        run.put("train.epochs", number if number % 1 else int(number), epochs)
    else:
        run.put("train.steps", theirs.count("max_steps"), "max_steps")
        theirs.needless("max_steps takes precedence.", epochs)


def optimizer(run: Experiment, key: str, rate: float, decay: float = 0) -> None:
    theirs = run.theirs
    run.put("train.learning_rate", theirs.number("learning_rate", rate), "learning_rate")
    name = theirs.word(key, "adamw_torch")
    if not _ADAMW.fullmatch(name):
        other_optimizer(run, name, key)
    elif re.search("8bit|4bit|fp8", name):
        theirs.lose("It is AdamW here too, but its state is not quantized.", key)
    else:
        theirs.carry("AdamW, as always", key)
    if theirs.has("weight_decay") or decay:
        run.put("train.weight_decay", theirs.number("weight_decay", decay), "weight_decay")
    if theirs.has("adam_beta1") or theirs.has("adam_beta2"):
        betas = [theirs.number("adam_beta1", 0.9), theirs.number("adam_beta2", 0.999)]
        run.put("train.adam_betas", betas, "adam_beta1", "adam_beta2")
    for same in filter(theirs.has, ("adam_epsilon", "max_grad_norm")):
        run.put(f"train.{same}", theirs.number(same), same)
    if theirs.has("loraplus_lr_ratio") and run.value("adapter.type") == "lora":
        run.put("train.loraplus_ratio", theirs.number("loraplus_lr_ratio"), "loraplus_lr_ratio")
    if theirs.number("loraplus_lr_embedding", 1e-6) == 1e-6:
        theirs.needless("This is the rate here too.", "loraplus_lr_embedding")
    else:
        theirs.lose("Under LoRA+, embeddings learn at 1e-6.", "loraplus_lr_embedding")
    run.put("train.seed", theirs.count("seed", 42), "seed")


def other_optimizer(run: Experiment, name: str, *keys: str) -> None:
    run.theirs.lose(f"The optimizer is AdamW, and not {name}.", *keys)
    run.mark("train.learning_rate", f"This rate was chosen for {name}, but AdamW is used.")


def schedule(run: Experiment, key: str, default: str, warmup: float = 0) -> None:
    theirs = run.theirs
    name = theirs.word(key, default)
    run.put("train.schedule", _SCHEDULES.get(name, "cosine"), key)
    if name not in _SCHEDULES:
        theirs.lose(f"The launcher lacks the schedule {name}.", key)
        run.mark("train.schedule", f"This stands in for {name}, which the launcher lacks.")
    options, peak = theirs.section("lr_scheduler_kwargs"), run.value("train.learning_rate")
    floors = [
        (options, "min_lr", 1, "cosine_with_min_lr"),
        (options, "min_lr_rate", peak, "cosine_with_min_lr"),
        (theirs, "cosine_min_lr_ratio", peak, "cosine"),
    ]
    for of, floor, unit, wanted in floors:
        if of.has(floor) and name == wanted:
            run.put(
                "train.min_learning_rate", float(f"{of.number(floor) * unit:.12g}"), floor, of=of
            )
        of.needless("Their schedule does not read it.", *[floor] * (name in _SCHEDULES))

    steps = theirs.number("warmup_steps")
    if name == "constant":
        theirs.needless("Their `constant` schedule has no warm-up.", "warmup_steps", "warmup_ratio")
    elif steps >= 1:
        run.put("train.warmup_steps", int(steps), "warmup_steps")
    elif steps or (theirs.has("warmup_steps") and not theirs.has("warmup_ratio")):
        run.put("train.warmup_ratio", steps, "warmup_steps")
    elif theirs.has("warmup_ratio") or warmup:
        run.put("train.warmup_ratio", theirs.number("warmup_ratio", warmup), "warmup_ratio")
    theirs.needless("The other warm-up key takes precedence.", "warmup_steps", "warmup_ratio")


def intervals(run: Experiment, epochs: float, patience: str) -> None:
    """Evaluations, checkpoints, and what depends on them."""
    theirs = run.theirs
    strategy = theirs.first("eval_strategy", "evaluation_strategy")
    of_evaluation = ("evals_per_epoch", "eval_steps", strategy, "load_best_model_at_end", patience)
    if not (run.value("data.eval") or run.value("data.eval_size")):
        theirs.needless("No rows are held out.", *of_evaluation, "do_eval")
    else:
        often = _interval(run, epochs, of_evaluation[:3], "eval_steps", "evals_per_epoch")
        if theirs.count(patience) and often:
            run.put("train.early_stopping", theirs.count(patience), patience)
        if theirs.on("load_best_model_at_end") or run.value("train.early_stopping"):
            best = theirs.on("load_best_model_at_end")
            run.put("train.keep_best", best, "load_best_model_at_end")
        theirs.needless("It has no effect there either.", "load_best_model_at_end", patience)
        theirs.needless("Held-out rows are always evaluated.", "do_eval")
    if theirs.word("metric_for_best_model") in ("loss", "eval_loss"):
        theirs.needless("It is the metric here too.", "metric_for_best_model", "greater_is_better")
    keys = ("saves_per_epoch", "save_steps", "save_strategy")
    _interval(run, epochs, keys, "checkpoint_steps", "checkpoints_per_epoch")
    if theirs.count("save_total_limit"):
        run.put("train.keep_checkpoints", theirs.count("save_total_limit"), "save_total_limit")
    theirs.needless("It is off.", "save_total_limit")


def _interval(
    run: Experiment, epochs: float, keys: tuple[str, ...], in_steps: str, in_epochs: str
) -> bool:
    """Their interval is a number in each epoch, a number of steps, or a share of the run."""
    theirs, (per_epoch, steps, strategy) = run.theirs, keys
    total, every = run.value("train.steps"), theirs.number(steps)
    if theirs.number(per_epoch) and epochs:
        # axolotl divides the whole run by this, also if max_steps sets its length.
        every, source = 1 / (theirs.number(per_epoch) * epochs), per_epoch
    elif every >= 1 and theirs.word(strategy, "steps") in ("steps", "best"):
        run.put(f"train.{in_steps}", int(every), steps, strategy)
        return True
    elif theirs.word(strategy) == "epoch":
        run.put(f"train.{in_epochs}", 1, strategy)
        theirs.needless(f"{strategy} takes precedence.", steps)
        return True
    elif 0 < every < 1 and epochs:
        source = steps
    else:
        theirs.needless("A run always evaluates and saves at its end, and saves by time.", *keys)
        return False
    if total:
        run.put(f"train.{in_steps}", math.ceil(round(total * every, 6)) or 1, source, strategy)
    else:
        run.put(f"train.{in_epochs}", round(1 / (every * epochs)) or 1, source, strategy)
    theirs.needless(f"{source} takes precedence.", *keys)
    return True


def trackers(run: Experiment, names: list[str], *keys: str) -> None:
    if ours := [name for name in _TRACKERS if name in names]:
        run.put("trackers.use", ours, *keys)
    if others := [name for name in names if name not in (*_TRACKERS, "none", "false")]:
        run.theirs.lose(f"The trackers are {', '.join(_TRACKERS)}, not {', '.join(others)}.", *keys)
    run.theirs.needless("No tracker is used.", *keys)


def fsdp(run: Experiment, *keys: str, offload: bool = False) -> None:
    if run.value("model.quantize") == "int8":
        run.theirs.needless("int8 weights are not sharded here.", *keys)
        return
    run.put("engine.type", "fsdp", *keys)
    if offload:
        run.put("engine.offload", True)


def deepspeed(run: Experiment, key: str, of: PeerConfig | None = None) -> None:
    """The stage and the offloading. The file's tuning does not change the result."""
    of = of or run.theirs
    if not of.has(key):
        return
    given = of.get(key)
    settings = given if isinstance(given, dict) else _json(run, of.text(key))
    if isinstance(zero := settings.get("zero_optimization"), dict):
        parts = [zero.get("offload_optimizer"), zero.get("offload_param")]
        stage = str(zero.get("stage"))
        offload = any(isinstance(x, dict) and x.get("device") in ("cpu", "nvme") for x in parts)
    else:
        name = "" if settings else str(given).rpartition("/")[2]
        named = re.search(r"z(?:ero)?_?(\d)", name)
        stage, offload = named[1] if named else "", "offload" in name
    if stage not in ("1", "2", "3") or run.value("model.quantize") or run.value("engine.type"):
        of.needless("The launcher shards the model as far as memory requires.", key)
    else:
        run.put("engine.config", f"zero{stage}", key, of=of)
        if offload:
            run.put("engine.offload", True)
    if "scheduler" in settings:
        of.lose("Its stage is carried over, but not its scheduler.", key)
        run.mark("train.schedule", "The DeepSpeed file has a scheduler of its own. Compare them.")
    kind = settings.get("optimizer")
    if isinstance(kind, dict) and str(kind.get("type")).lower() not in ("adam", "adamw"):
        other_optimizer(run, "the one in the DeepSpeed file", key)


def _json(run: Experiment, name: str) -> dict[str, Any]:
    with suppress(InputError, ValueError, RecursionError):
        if (file := run.find(name)) and isinstance(found := json.loads(tree.read_text(file)), dict):
            return found
    return {}
