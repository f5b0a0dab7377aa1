"""An axolotl config as one of ours. The defaults are those of its commit 067b021c."""

import math
import re

from launcher.starter.peers import axolotl_data, batch, trainer
from launcher.starter.peers.experiment import Experiment
from launcher.starter.peers.settings import Reasons

_NEEDLESS: Reasons = {
    "The classes follow from the model's files.": (
        "model_type type_of_model tokenizer_type tokenizer_use_fast tokenizer_legacy "
        "cls_model_config is_*_derived_model base_model_ignore_patterns lora_fan_in_fan_out"
    ),
    "Rows are tokenized once, into the launcher's own cache.": (
        "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory "
        "skip_prepare_dataset streaming streaming_multipack_buffer_size total_num_tokens "
        "pretrain_multipack_buffer_size"
    ),
    "Examples are always packed without padding, and never attend to each other.": (
        "sample_packing* eval_sample_packing pad_to_* multipack_real_batches batch_flattening "
        "pretrain_multipack_attn max_packed_sequence_len dpo_padding_free"
    ),
    "The launcher chooses the attention and the fused kernels.": (
        "*cross_entropy* flex_attn_* flash_optimum *_attn_impl sdpa_varlen use_scattermoe "
        "use_sonicmoe experts_implementation deepcompile dsv4_fp4_grouped_mode"
    ),
    "The end-of-turn token is found from the template, and trained if it never was.": (
        "eot_tokens fix_untrained_tokens"
    ),
    "The embedding grows by itself, only as far as new tokens need.": (
        "resize_token_embeddings_to_32x mean_resizing_embeddings"
    ),
    "The launcher loads the model without a second copy.": (
        "experimental_skip_move_to_device qlora_sharded_model_loading lora_on_cpu max_memory "
        "gpu_memory_limit gc_steps gc_collect_steps torch_empty_cache_steps"
    ),
    "A quantized release is recognized, and dequantized for training.": (
        "model_quantization_config model_quantization_config_kwargs"
    ),
    "Submitting the config again resumes the run.": "auto_resume_from_checkpoints",
    "The reference's scores are always computed before step 1.": "precompute_ref_log_probs",
    "The towers are never trained.": "freeze_mm_modules",
    "Unknown keys are always refused.": "strict",
    "The launcher starts and connects the ranks.": "dp_shard_size dp_replicate_size world_size",
    "Adapters and the loss are float32.": "peft_autocast_adapter_dtype embeddings_skip_upcast",
}
_LACKING: Reasons = {
    trainer.NO_IMAGES: "processor_type processor_kwargs image_size image_resize_algorithm",
    "A run fails when its loss is not finite, and has no threshold. A callback can stop it.": (
        "loss_watchdog_*"
    ),
    "The tokenizer is the model's own, as transformers loads it.": (
        "tokenizer_config tokenizer_use_mistral_common added_tokens_overrides tokens"
    ),
    "The model is built from its own config.json.": (
        "base_model_config model_config overrides_of_model_config rope_scaling"
    ),
    "Held-out rows have the same data.max_length.": "eval_sequence_len",
    "The launcher lacks PoSE.": "use_pose pose_*",
    "Routed experts are not quantized.": "quantize_moe_experts",
    "Experts are trained as the model stores them.": "llama4_linearized_experts",
    "The launcher lacks training on GPTQ weights.": "gptq gptq_*",
    "The launcher lacks quantization-aware training.": "qat use_onebitllms nvfp4_merge_aware",
    "The launcher lacks LoftQ and layer replication.": "peft peft_layer_replication",
    "The launcher lacks ReLoRA.": "relora relora_* jagged_restart_*",
    "The rate has one warm-up and one decay, for all parameters.": (
        "lr_quadratic_warmup cosine_constant_lr_ratio lr_div_factor lr_groups embedding_lr*"
    ),
    "Rows are not filtered. data.transform can drop them.": (
        "dataset_exact_deduplication min_sample_len"
    ),
    "`evaluate: true` generates answers after training, and not during it.": (
        "do_causal_lm_eval eval_causal_lm_metrics eval_table_size eval_max_new_tokens "
        "generate_samples generation_* num_generation_samples do_bench_eval bench_*"
    ),
    "Set the tracker's own environment variable, such as WANDB_ENTITY, under slurm.env.": (
        "wandb_* mlflow_* hf_mlflow_*"
    ),
    "It belongs to a task that is not imported.": (
        "orpo_alpha simpo_gamma cpo_alpha kto_* ebft vllm num_labels center_rewards_coefficient "
        "eaft_* rl_beta kd_* dpo_loss_weights"
    ),
}
_BY_HAND = {
    "grpo": ("GRPO", "grpo.md"),
    "orpo": ("ORPO", "dpo.md"),
    "simpo": ("SimPO", "dpo.md"),
    "reward_model": ("reward models", "reward.md"),
}
_OTHER_OBJECTIVES = {
    "process_reward_model": "process reward models",
    "diffusion": "diffusion training",
    "use_eaft": "the EAFT loss",
    "kd_trainer": "distillation",
    "dpo_use_weighting": "weighted DPO",
    "dpo_label_smoothing": "DPO's label smoothing",
    "trainer_cls": "axolotl's trainer classes",
}
_OTHER_WEIGHTS = {
    "unfrozen_parameters": "frozen layers",
    "lisa_n_layers": "LISA",
    "spectrum_top_fraction": "Spectrum",
    "reinit_weights": "random initial weights",
}
_LANGUAGE_MODEL = ({"modellanguage_model", "lm_head"}, {"language_model", "lm_head"})
"""The patterns, without their punctuation, that freeze only a multimodal model's towers."""
_ONLY_FASTER = ("liger", "cut_cross_entropy", "kernels")
_LORA_OPTIONS = {
    "lora_target_parameters": "adapter.target_parameters",
    "lora_exclude_modules": "adapter.exclude_modules",
    "lora_modules_to_save": "adapter.modules_to_save",
    "lora_rank_pattern": "adapter.rank_pattern",
    "lora_alpha_pattern": "adapter.alpha_pattern",
    "peft_layers_to_transform": "adapter.layers_to_transform",
    "peft_layers_pattern": "adapter.layers_pattern",
    "peft_use_dora": "adapter.use_dora",
    "peft_use_rslora": "adapter.use_rslora",
    "peft_init_lora_weights": "adapter.init_lora_weights",
    "peft_trainable_token_indices": "adapter.trainable_token_indices",
    "peft_ensure_weight_tying": "adapter.ensure_weight_tying",
}
_WARMUP = ("warmup_steps", "warmup_ratio")
_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def translate(run: Experiment) -> None:
    theirs = run.theirs
    trainer.output(run, "./model-out")
    _model(run)
    _task(run)
    datasets = axolotl_data.translate(run)
    _tokens(run)
    _adapter(run)

    given = theirs.has("batch_size") and not theirs.has("gradient_accumulation_steps")
    keys = ["batch_size"] if given else ["micro_batch_size", "gradient_accumulation_steps"]
    sizes = [theirs.first("context_parallel_size", "sequence_parallel_degree")]
    sharing = math.prod(theirs.count(key) or 1 for key in [*sizes, "tensor_parallel_size"])
    replicas = [theirs.count(key) for key in ("dp_shard_size", "dp_replicate_size")]
    gpus = math.prod(filter(None, replicas)) * sharing if max(replicas) > 1 else 0
    packs = theirs.on("sample_packing") and not theirs.on("rl")
    batch.write(
        run,
        {key: theirs.count(key, 1) for key in keys},
        datasets,
        packing="sample_packing" if packs else None,
        sharing=sharing,
        gpus=gpus or theirs.count("ray_num_workers"),
    )
    theirs.needless("The other batch sizes decide.", "batch_size", "micro_batch_size")
    theirs.needless(
        "It is off.", *(key for key in theirs.matching("*_parallel_size") if theirs.get(key) == 1)
    )

    trainer.length(run, "num_epochs", 1)
    trainer.optimizer(run, "optimizer", 2e-4)
    if not theirs.has("learning_rate"):
        run.put("train.learning_rate", 2e-4)
        run.mark("train.learning_rate", "The imported config has no rate, and axolotl no default.")
    trainer.schedule(run, "lr_scheduler", "cosine", warmup=0.03)
    if run.value("train.warmup_ratio") and not any(map(theirs.has, _WARMUP)):
        run.put("train.warmup_ratio", 0.03, comment="axolotl's default, which it caps at 100 steps")
    trainer.intervals(run, theirs.number("num_epochs", 1), "early_stopping_patience")
    if run.value("train.early_stopping"):
        run.put("train.keep_best", True, comment="as axolotl does when it stops early")
    _engine(run)
    _trackers(run)
    _plugins(run)
    theirs.sort_out(trainer.NEEDLESS, {})
    theirs.sort_out(_NEEDLESS, _LACKING)
    theirs.sort_out({}, trainer.LACKING)


def _model(run: Experiment) -> None:
    theirs = run.theirs
    trainer.model(run, "base_model", theirs.first("revision_of_model", "model_revision"))
    for key in ("base_model_config", "tokenizer_config"):
        if theirs.get(key) == theirs.get("base_model"):
            theirs.needless("It is the base model.", key)
    if theirs.get("bf16") is False and not any(map(theirs.on, ("fp16", "float16", "bfloat16"))):
        run.put("model.dtype", "float32", "bf16")
    halves = {"bf16": "bfloat16", "bfloat16": "bfloat16", "fp16": "float16", "float16": "float16"}
    trainer.precision(run, halves | {"float32": "float32"})
    bits = {"load_in_4bit": "nf4", "load_in_8bit": "int8"}
    if (chosen := next(filter(theirs.on, bits), None)) and theirs.on("adapter"):
        run.put("model.quantize", bits[chosen], chosen)
    theirs.needless("It is off, or there is no adapter.", *bits)
    options = theirs.section("bnb_config_kwargs")
    for name, ours in (("bnb_4bit_quant_type", "nf4"), ("bnb_4bit_use_double_quant", True)):
        if options.get(name) == ours:
            options.needless("It is so here too.", name)
        else:
            options.lose("4-bit weights are nf4, with double quantization.", name)
    options.needless("It follows model.dtype.", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage")


def _task(run: Experiment) -> None:
    theirs = run.theirs
    kind, trl = theirs.word("rl") if theirs.on("rl") else "sft", theirs.section("trl")
    losses = theirs.names("dpo_loss_type")
    if page := _BY_HAND.get(own := "reward_model" if theirs.on("reward_model") else kind):
        run.by_hand("task.type", *page, own if theirs.has(own) else "rl")
        trl.lose("It belongs to a task that is not imported.", *trl.values)
    elif kind not in ("sft", "dpo"):
        run.lack("task.type", kind.upper(), "rl")
        trl.lose("It belongs to a task that the launcher lacks.", *trl.values)
    elif losses not in ([], ["sigmoid"]):
        run.lack("task.type", f"DPO's loss {' and '.join(losses)}", "rl", "dpo_loss_type")
    else:
        run.put("task.type", kind, *["rl", "dpo_loss_type"] * (kind == "dpo"))
        theirs.needless("It is off.", "rl")
    theirs.needless("It is off.", "reward_model")
    for key, feature in _OTHER_OBJECTIVES.items():
        if theirs.on(key):
            run.lack("task.type", feature, key)
        theirs.needless("It is off.", key)
    if run.value("task.type") == "dpo":
        of, key = (
            (trl, "beta") if trl.has("beta") else (theirs, theirs.first("rl_beta", "dpo_beta"))
        )
        run.put("task.beta", of.number(key, 0.1), key, of=of)
        theirs.needless("Another key for beta takes precedence.", "rl_beta", "dpo_beta")


def _tokens(run: Experiment) -> None:
    theirs, special = run.theirs, run.theirs.section("special_tokens")
    listed = theirs.names("tokens") if isinstance(theirs.get("tokens"), list) else []
    if tokens := [*dict.fromkeys(listed + special.names("additional_special_tokens"))]:
        run.put("model.new_tokens", tokens, *["tokens"] * bool(listed))
        special.carry("model.new_tokens", "additional_special_tokens")
    special.needless("No pad token is needed.", "pad_token")
    if run.value("data.template") != "alpaca" and run.value("data.long_rows") != "split":
        special.needless("The token that ends a turn is found from the template.", "eos_token")
    said = "The tokenizer's own is used. Nothing is lost if that is the same."
    special.sort_out({}, {said: "bos_token eos_token unk_token"})


def _adapter(run: Experiment) -> None:
    theirs = run.theirs
    kind = theirs.word("adapter") if theirs.on("adapter") else "none"
    run.put("adapter.type", "none" if kind == "none" else "lora", "adapter")
    if kind not in ("none", "lora", "qlora"):
        run.lack("adapter.type", f"the adapter {kind}", "adapter")
    features = dict(_OTHER_WEIGHTS)
    unfrozen = {re.sub(r"\W", "", one) for one in theirs.names("unfrozen_parameters")}
    if unfrozen in _LANGUAGE_MODEL:
        theirs.needless("The language model is trained, and no tower.", "unfrozen_parameters")
        del features["unfrozen_parameters"]
    for key, feature in features.items():
        if theirs.on(key):
            run.lack("adapter.type", feature, key, *theirs.matching("lisa_*"))
        theirs.needless("It is off.", key)
    of_lora = theirs.matching("lora_* peft_*")
    if kind == "none":
        theirs.needless("There is no adapter.", *of_lora, "loraplus_lr_ratio")
        return
    if theirs.has("lora_model_dir"):
        run.put("adapter.init_from", run.located(theirs.text("lora_model_dir")), "lora_model_dir")
        theirs.needless("The initial adapter's own settings count.", *of_lora)
        return
    for key, ours, default in (
        ("lora_r", "adapter.r", 16),
        ("lora_alpha", "adapter.lora_alpha", 32),
    ):
        if theirs.has(key):
            number = theirs.number(key)
            run.put(ours, number if number % 1 else int(number), key)
        else:
            run.put(ours, default)
            run.mark(ours, f"The imported config has no {key}, and axolotl no default.")
    if theirs.has("lora_dropout"):
        run.put("adapter.lora_dropout", theirs.number("lora_dropout"), "lora_dropout")
    _targets(run)
    if theirs.get("peft_init_lora_weights") is False:
        run.put("adapter.init_lora_weights", False, "peft_init_lora_weights")
    trainer.optional(run, _LORA_OPTIONS)


def _targets(run: Experiment) -> None:
    theirs, key, ours = run.theirs, "lora_target_modules", "adapter.target_modules"
    given = theirs.get(key)
    names = [given] if isinstance(given, str) else theirs.names(key)
    if theirs.on("lora_target_linear"):
        if outer := [name for name in names if "embed" in name or "lm_head" in name]:
            run.put(ours, _PROJECTIONS + outer, key, "lora_target_linear")
            run.mark(ours, "These are Llama's names for all linear layers. Use your model's.")
        theirs.carry(f"{ours}, which is all linear layers by default", key, "lora_target_linear")
    elif isinstance(given, str):
        # With the images gone, the expression should also fit a release that has no towers.
        run.put(ours, given.replace("model.language_model.", "model.(?:language_model.)?"), key)
    elif names or theirs.has("lora_target_parameters"):
        run.put(ours, names, key)
    else:
        run.put(ours, ["q_proj", "v_proj"])
        run.mark(ours, "The imported config names no targets. These are PEFT's for Llama.")
    theirs.needless("It is off.", "lora_target_linear")


def _engine(run: Experiment) -> None:
    theirs, options = run.theirs, run.theirs.get("fsdp_config", {})
    if theirs.on("fsdp") or theirs.on("fsdp_config"):
        keys = ("offload_params", "fsdp_offload_params")
        offload = isinstance(options, dict) and any(map(options.get, keys))
        offload = offload or "offload" in str(theirs.get("fsdp"))
        trainer.fsdp(run, "fsdp", "fsdp_config", "fsdp_version", offload=offload)
    trainer.deepspeed(run, "deepspeed")


def _trackers(run: Experiment) -> None:
    theirs = run.theirs
    switches = {
        "wandb": ("use_wandb", "wandb_project"),
        "mlflow": ("use_mlflow", "mlflow_experiment_name"),
        "tensorboard": ("use_tensorboard",),
    }
    used = [name for name, keys in switches.items() if any(map(theirs.on, keys))]
    if theirs.word("wandb_mode") == "disabled":
        used = [name for name in used if name != "wandb"]
    trainer.trackers(run, used, *(f"use_{name}" for name in used))
    names = {
        "trackers.project": ("wandb_project", "mlflow_experiment_name"),
        "trackers.name": ("wandb_name", "mlflow_run_name"),
    }
    for ours, keys in names.items():
        if used and theirs.has(key := theirs.first(*keys)):
            run.put(ours, theirs.text(key), key)
    unused = [name for name in switches if name not in used]
    theirs.needless(
        "This tracker is not used.",
        *(key for name in unused for key in theirs.matching(f"use_{name} {name}_*")),
    )


def _plugins(run: Experiment) -> None:
    names = run.theirs.names("plugins")
    others = [one for one in names if not any(f".{name}." in one for name in _ONLY_FASTER)]
    if others:
        short = ", ".join(one.rpartition(".")[2] for one in others)
        run.theirs.lose(f"The launcher does not run axolotl's plugins: {short}.", "plugins")
    run.theirs.needless("The launcher has its own fused kernels and loss.", "plugins")
