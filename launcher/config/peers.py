"""The keys that people bring from transformers, TRL, axolotl, LLaMA-Factory and sbatch.

A name with a dot means that only in its section.
"""

from launcher.config.task_types import BUILT_IN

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
    "train.max_grad_norm": "gradient_clipping",
    "train.checkpoint_steps": "save_steps",
    "train.keep_checkpoints": "save_total_limit",
    "train.keep_best": "load_best_model_at_end",
    "federated.local_epochs": "federated.epochs",
    "engine.activation_checkpointing": "gradient_checkpointing",
    "engine.config": "deepspeed",
    "slurm.nodes": "num_nodes nnodes",
    "slurm.gpus_per_node": "gpus gres",
    "slurm.memory": "mem",
    "trackers.use": "report_to",
    "trackers.project": "wandb_project mlflow_experiment_name",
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
    "Set train.warmup_steps to this share of the steps, whose number `check` shows.": (
        "warmup_ratio"
    ),
    "train.eval_steps counts steps. `check` shows how many the run has.": (
        "evals_per_epoch eval_strategy evaluation_strategy"
    ),
    "train.checkpoint_steps counts steps. `check` shows how many the run has.": (
        "saves_per_epoch save_strategy"
    ),
    "Every step is logged. Leave it out.": "logging_steps logging_strategy logging_first_step",
    "The optimizer is always AdamW, with betas 0.9 and 0.999 and eps 1e-8.": (
        "optim optimizer adam_beta1 adam_beta2 adam_epsilon beta1 beta2 betas"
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
    "The model's own chat template is used by default. data.template takes a Jinja file.": (
        "chat_template data.template"
    ),
    "Submitting the same config again resumes from the last checkpoint.": (
        "resume_from_checkpoint"
    ),
    "A tracked run is named after its output folder. For W&B, WANDB_NAME overrides that.": (
        "run_name wandb_name trackers.name trackers.run_name trackers.wandb_name"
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
