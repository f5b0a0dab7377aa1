"""The keys that people bring from transformers, TRL, axolotl, LLaMA-Factory and sbatch.

A name with a dot means that only in its section.
"""

import shlex
from collections.abc import Collection
from typing import Literal

from launcher.config.task_types import BUILT_IN

Peer = Literal["axolotl", "LLaMA-Factory", "TRL"]

_SAME = {
    "output": "output_dir",
    "model.name": "base_model model_name model_name_or_path model.path",
    "model.revision": "model_revision revision_of_model",
    "model.dtype": "torch_dtype",
    "task.beta": "dpo_beta pref_beta rl_beta",
    "data.train": "dataset datasets dataset_name train_dataset train_file data.path",
    "data.eval": "eval_dataset test_datasets validation_file",
    "data.eval_size": "val_set_size val_size",
    "data.max_length": "cutoff_len max_seq_len max_seq_length sequence_len",
    "data.train_on_prompt": "train_on_inputs",
    "data.max_rows": "max_samples",
    "data.system_prompt": "default_system default_system_message",
    "data.template": "chat_template",
    "adapter": "lora peft_config",
    "adapter.init_from": "adapter_name_or_path lora_model_dir",
    "adapter.r": "r lora_r lora_rank adapter.rank",
    "adapter.lora_alpha": "lora_alpha adapter.alpha",
    "adapter.lora_dropout": "lora_dropout adapter.dropout",
    "adapter.target_modules": "target_modules lora_target lora_target_modules",
    "adapter.modules_to_save": "modules_to_save lora_modules_to_save additional_target",
    "adapter.use_dora": "use_dora peft_use_dora",
    "adapter.use_rslora": "use_rslora peft_use_rslora",
    "train.batch_size": "global_batch_size effective_batch_size total_batch_size",
    "train.learning_rate": "lr",
    "train.steps": "max_steps",
    "train.epochs": "num_epochs num_train_epochs",
    "train.schedule": "lr_scheduler lr_scheduler_type scheduler",
    "train.min_learning_rate": "min_lr",
    "train.adam_betas": "adam_beta1 adam_beta2 betas",
    "train.adam_epsilon": "eps adam_eps",
    "train.loraplus_ratio": "loraplus_lr_ratio",
    "train.early_stopping": "early_stopping_patience early_stopping_steps",
    "train.checkpoints_per_epoch": "saves_per_epoch",
    "train.max_grad_norm": "gradient_clipping",
    "train.checkpoint_steps": "save_steps",
    "train.keep_checkpoints": "save_total_limit",
    "train.keep_best": "load_best_model_at_end",
    "data.corpus": "evaluate.corpus task.mine.corpus",
    "federated.local_epochs": "federated.epochs",
    "engine.activation_checkpointing": "gradient_checkpointing",
    "engine.config": "deepspeed",
    "slurm.nodes": "num_nodes nnodes",
    "slurm.gpus_per_node": "gpus gres",
    "slurm.memory": "mem",
    "trackers.use": "report_to",
    "trackers.project": "wandb_project mlflow_experiment_name",
    "trackers.name": "run_name wandb_name mlflow_run_name",
}
SAME = {name: key for key, names in _SAME.items() for name in names.split()}
"""Our key for the same setting."""

_NOTES = {
    "train.batch_size is the global batch size: set it to the per-device size x gradient "
    "accumulation steps x GPUs. The launcher chooses the micro-batches.": (
        "per_device_train_batch_size per_gpu_train_batch_size per_device_batch_size "
        "micro_batch_size train_micro_batch_size_per_gpu train_batch_size "
        "gradient_accumulation_steps gradient_accumulation grad_accum"
    ),
    "It is the global batch size, over all GPUs and accumulation steps.": "train.batch_size",
    "It counts the GPUs of one node.": "gpus gres",
    "It takes the path of a file or folder, or a hub dataset's name.": "dataset datasets",
    "It takes PEFT's module names, and is all linear layers by default.": "lora_target",
    "All linear layers are adapted by default.": "lora_target_linear",
    "Give train.evals_per_epoch or train.eval_steps.": "eval_strategy evaluation_strategy",
    "Give train.checkpoints_per_epoch or train.checkpoint_steps.": "save_strategy",
    "train.min_learning_rate is the floor as a rate, not as a fraction of the peak.": (
        "min_lr_rate cosine_min_lr_ratio lr_scheduler_kwargs"
    ),
    "It takes both, as in [0.9, 0.999].": "train.adam_betas",
    "Every step is logged. Leave it out.": "logging_steps logging_strategy logging_first_step",
    "The optimizer is always AdamW, with train.adam_betas and train.adam_epsilon.": (
        "optim optimizer beta1 beta2"
    ),
    "Precision is model.dtype: auto, bfloat16, float16 or float32.": (
        "bf16 fp16 bfloat16 float16 mixed_precision"
    ),
    "For QLoRA, set model.quantize to nf4 (4 bits) or int8.": (
        "load_in_4bit load_in_8bit quantization_bit quantization_method"
    ),
    f"task.type can be {', '.join([*BUILT_IN][:-1])} or {[*BUILT_IN][-1]}.": "rl stage",
    "engine.type: zero3 is ZeRO-3. For another stage, name a DeepSpeed file in engine.config.": (
        "engine.stage zero_stage"
    ),
    "For FSDP, set engine.type to fsdp, or name an accelerate file in engine.config.": (
        "fsdp fsdp_config"
    ),
    "adapter.type is lora by default, and none trains all weights.": "finetuning_type",
    "DPO's loss is the sigmoid loss. For your own, see docs/extending.md.": "loss_type pref_loss",
    "Packing needs no key. train.batch_size counts rows, not packed sequences.": (
        "packing sample_packing neat_packing"
    ),
    "Only the assistant's turns are trained, unless data.train_on_prompt is true.": (
        "assistant_only_loss completion_only_loss"
    ),
    "It takes a name or a Jinja file, and is the model's own by default.": "data.template",
    "Submitting the same config again resumes from the last checkpoint.": (
        "resume_from_checkpoint"
    ),
    "Name the rows' columns under data.columns. The run folder is `output`, at the top.": (
        "data.output"
    ),
    "Jobs log to the run folder, which is `output`, at the top.": "slurm.output",
    "The launcher starts one rank for each GPU, or engine.ranks_per_node.": (
        "ntasks ntasks_per_node tasks_per_node nproc_per_node"
    ),
}
NOTES = {name: note for note, names in _NOTES.items() for name in names.split()}
"""What has no key of the same meaning, or needs a word with it. Our own keys may have one too."""

_OF_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "cutoff_len", "dataset_dir"}
_OF_ITS_V1 = {"model_class", "train_dataset", "dist_config", "kernel_config", "peft_config"}


def written_for(keys: Collection[str]) -> Peer | None:
    """Whose config has these keys at its top. One of ours with a stray key is nobody's."""
    if {"data", "train", "extends"} & {*keys}:
        return None
    if "model" in keys:
        return "LLaMA-Factory" if "output" not in keys and _OF_ITS_V1 & {*keys} else None
    if "base_model" in keys or {"datasets", "sequence_len"} <= {*keys}:
        return "axolotl"
    if _OF_LLAMA_FACTORY & {*keys} and {"model_name_or_path", "dataset"} & {*keys}:
        return "LLaMA-Factory"
    if "model_name_or_path" in keys:
        return "LLaMA-Factory" if "dataset" in keys else "TRL"
    return None


def redirection(keys: Collection[str], file: str) -> str | None:
    """The one thing to say of another trainer's config, in place of a problem for each key."""
    peer = written_for(keys)
    if peer == "TRL":
        return (
            f"{file}: is a config for TRL or transformers. docs/migrating.md translates its keys."
        )
    command = f"launcher init --from {shlex.quote(file)}"
    return peer and f"{file}: is a config for {peer}. Import it with `{command}`."
