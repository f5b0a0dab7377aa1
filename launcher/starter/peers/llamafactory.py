"""A LLaMA-Factory config as one of ours. The defaults are those of its commit ff6d4d12."""

import math
import re

from launcher.errors import InputError
from launcher.starter.peers import batch, datasets, llamafactory_data, trainer
from launcher.starter.peers.experiment import Experiment
from launcher.starter.peers.settings import PeerConfig, Reasons

_NEEDLESS: Reasons = {
    "Rows are tokenized once, into the launcher's own cache.": (
        "overwrite_cache preprocessing_* tokenized_path data_shared_file_system streaming "
        "buffer_size batching_workers"
    ),
    "Examples are always packed without padding, and never attend to each other.": (
        "packing neat_packing use_packed_sequences ignore_pad_token_for_loss"
    ),
    "The embedding grows by itself, only as far as new tokens need.": "resize_vocab",
    "Trained weights and the loss are float32.": "upcast_layernorm upcast_lmhead_output",
    "The launcher loads the model from HF_HOME, without a second copy.": (
        "cache_dir offload_folder quantization_device_map use_fast_tokenizer init_config"
    ),
    "The launcher starts and connects the ranks.": (
        "master_addr master_port dist_timeout dp_size mp_*_size"
    ),
    "It is for generating, and not for training.": (
        "infer_* sample_backend max_new_tokens temperature top_p top_k do_sample use_kv_cache"
    ),
    "Checkpoints can always be resumed from.": "save_ckpt_as_hf",
    "The config is for training.": "do_train",
}
_LACKING: Reasons = {
    trainer.NO_IMAGES: "image_* video_* audio_* media_dir crop_to_patches use_audio_in_video",
    "The model is built from its own config.json.": "rope_scaling shift_attn mixture_of_depths",
    "The launcher lacks the routers' auxiliary loss.": "moe_aux_loss_coef",
    "The launcher lacks PiSSA, and starts LoRA as usual.": "pissa_*",
    "The launcher lacks KTransformers and Megatron, and uses its own engines.": (
        "use_kt kt_* use_mca *megatron* *hyper_parallel* use_distributed_optimizer overlap_* "
        "*_fusion moe_* recompute_*"
    ),
    "`evaluate: true` generates answers after training, and not during it.": (
        "do_predict predict_with_generate compute_accuracy eval_num_beams eval_on_each_dataset"
    ),
    "The sources are joined. A `weight` on each balances them.": "mix_strategy interleave_probs",
    "Tools and reasoning are written as the chat template does.": "tool_format preserve_thinking",
    "New tokens start as the mean of the others, and are named in model.new_tokens.": (
        "new_special_tokens_config init_special_tokens split_special_tokens"
    ),
    "It belongs to another task.": (
        "pref_beta simpo_gamma kto_* ppo_* reward_model* asft_alpha eaft_alpha"
    ),
}
_STAGES = {"sft": "sft", "pt": "sft", "dpo": "dpo", "rm": "reward"}
_OTHER_OBJECTIVES = {
    "use_dft_loss": "the DFT loss",
    "use_asft_loss": "the ASFT loss",
    "use_eaft_loss": "the EAFT loss",
}
_OTHER_DPO = {
    "pref_ftx": "DPO with an added SFT loss",
    "pref_bco_weight": "DPO with an added BCO loss",
    "dpo_label_smoothing": "DPO's label smoothing",
    "ld_alpha": "LD-DPO",
    "ref_model": "a separate reference model",
}
_OPTIMIZERS = {
    "galore": "GaLore",
    "apollo": "APOLLO",
    "badam": "BAdam",
    "adam_mini": "Adam-mini",
    "muon": "Muon",
}
_TEMPLATES = {
    "alpaca": "alpaca",
    "chatml": "chatml",
    "llama2": "llama2",
    "llama3": "llama3",
    "gemma": "gemma",
    "gemma2": "gemma",
    "mistral": "mistral",
    "phi": "phi3",
    "phi4": "phi4",
    "zephyr": "zephyr",
    "vicuna": "vicuna",
}
_SYSTEM_PROMPTS = {
    "zephyr": "You are Zephyr, a helpful assistant.",
    "qwen": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
    "smollm2": "You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
} | dict.fromkeys(
    ("gemma4", "gemma4n", "mimo", "minimax1", "qwen2_audio", "qwen2_omni", "qwen2_vl", "youtu_vl"),
    "You are a helpful assistant.",
)
"""Those that their templates add, whether or not the model's own does."""
_WITH_OTHER_PROMPTS = re.compile(
    "aeva|chatml_de|dbrx|deepseekcoder|ernie|granite(3_vision|4)|intern(2|_vl)|kimi_vl|lfm2.*"
    "|llama2_zh|(video_)?llava(_next(_qwen|_video)?)?|mimo_v.|minicpm_.*|minimax2|moonlight"
    "|opencoder|sailor|seed_coder|telechat2|xuanyuan|yi_vl"
)


def translate(run: Experiment) -> None:
    theirs = run.theirs
    if theirs.has("model"):
        _translate_v1(run)
    else:
        _translate(run)
    theirs.needless(
        "It is off.",
        *(key for key in theirs.matching("*_parallel_size cp_size") if theirs.get(key) == 1),
    )
    theirs.sort_out(trainer.NEEDLESS, {})
    theirs.sort_out(_NEEDLESS, _LACKING)
    theirs.sort_out({}, trainer.LACKING)


def _translate(run: Experiment) -> None:
    theirs = run.theirs
    of_use = theirs.matching("export_dir infer_backend do_predict do_eval")
    if not theirs.on("do_train") and (of_use or theirs.has("do_train")):
        _refuse_untrained(run)
    trainer.output(run, "trainer_output")
    trainer.model(run, "model_name_or_path", "model_revision")
    trainer.precision(run, {"bf16": "bfloat16", "pure_bf16": "bfloat16", "fp16": "float16"})
    _quantization(run, theirs, "quantization_method")
    new = ("add_tokens", "add_special_tokens", "new_special_tokens")
    if tokens := [token for key in new for token in theirs.names(key)]:
        run.put("model.new_tokens", tokens, *new)

    stage = theirs.word("stage", "sft")
    _task(run, stage, "stage")
    listed = llamafactory_data.translate(run, stage)
    # Documents are packed by default, and then cut into rows wherever one is full.
    packs = theirs.on("packing") if theirs.has("packing") else stage == "pt"
    packs = (packs or theirs.on("neat_packing")) and stage in ("sft", "pt")
    _rows(run, stage, packs)
    _adapter(run)

    sharing = math.prod(
        theirs.count(f"{kind}_parallel_size") or 1
        for kind in ("tensor_model", "pipeline_model", "context")
    )
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    batch.write(
        run,
        {key: theirs.count(key, default) for key, default in sizes.items()},
        listed,
        packing=theirs.first("packing", "neat_packing") if packs else None,
        sharing=sharing,
        gpus=theirs.count("ray_num_workers"),
    )
    trainer.length(run, "num_train_epochs", 3)
    trainer.optimizer(run, "optim", 5e-5)
    for key, name in _OPTIMIZERS.items():
        if theirs.on(f"use_{key}"):
            trainer.other_optimizer(run, name, *theirs.matching(f"use_{key} {key}_*"))
        theirs.needless("It is off.", *theirs.matching(f"use_{key} {key}_*"))
    trainer.schedule(run, "lr_scheduler_type", "linear")
    trainer.intervals(run, theirs.number("num_train_epochs", 3), "early_stopping_steps")
    if theirs.on("fsdp"):
        trainer.fsdp(run, "fsdp", "fsdp_config", offload="offload" in str(theirs.get("fsdp")))
    trainer.deepspeed(run, "deepspeed")
    trainer.trackers(run, [name.lower() for name in theirs.names("report_to")], "report_to")
    if theirs.has("run_name") and run.value("trackers.use"):
        run.put("trackers.name", theirs.text("run_name"), "run_name")
    theirs.needless("No tracker is used.", "run_name")


def _refuse_untrained(run: Experiment) -> None:
    raise InputError(
        f"{run.file}: is a LLaMA-Factory config for chatting, evaluating or exporting, and trains "
        "nothing. Import the config that you trained with."
    )


def _quantization(run: Experiment, of: PeerConfig, method: str) -> None:
    keys = ("quantization_bit", method, "quantization_type", "double_quantization")
    bits, name = of.count(keys[0]), of.word(method, "bnb")
    if not bits:
        of.needless("Nothing is quantized.", *keys)
        return
    run.put("model.quantize", "int8" if bits == 8 else "nf4", *keys, of=of)
    if name not in ("bnb", "bitsandbytes", "auto") or bits not in (4, 8):
        of.lose(f"The launcher lacks {name} with {bits} bits, and uses bitsandbytes.", *keys[:2])
        run.mark("model.quantize", f"This stands in for {name} with {bits} bits.")
    if bits == 4 and of.word(keys[2], "nf4") != "nf4":
        of.lose("4-bit weights are nf4.", keys[2])
    if bits == 4 and not of.on(keys[3]):
        of.lose("nf4 always has double quantization.", keys[3])


def _task(run: Experiment, stage: str, *keys: str) -> None:
    theirs = run.theirs
    loss = theirs.word("pref_loss", "sigmoid")
    if stage not in _STAGES:
        run.lack("task.type", stage.upper(), *keys)
    elif stage == "dpo" and loss not in ("sigmoid", "orpo", "simpo"):
        run.lack("task.type", f"the preference loss {loss}", *keys, "pref_loss")
    else:
        run.put("task.type", _STAGES[stage], *keys)
    for key, feature in (_OTHER_OBJECTIVES | (_OTHER_DPO if stage == "dpo" else {})).items():
        if theirs.on(key):
            run.lack("task.type", feature, key)
    if run.value("task.type") == "dpo":
        run.put("task.beta", theirs.number("pref_beta", 0.1), "pref_beta")
        if loss not in ("orpo", "simpo"):
            theirs.carry("task.type", "pref_loss")
        else:
            said = "this also trains the prompt, as TRL does" if loss == "orpo" else ""
            run.put("task.loss", loss, "pref_loss", comment=said)
        if loss == "simpo":
            run.put("task.gamma", theirs.number("simpo_gamma", 0.5), "simpo_gamma")
    theirs.needless(
        "It is off, or for another stage.", *_OTHER_OBJECTIVES, *_OTHER_DPO, "pref_loss"
    )


def _rows(run: Experiment, stage: str, packs: bool) -> None:
    theirs = run.theirs
    trainer.held_out(run, "val_size")
    if theirs.has("max_samples"):
        run.put("data.max_rows", theirs.count("max_samples"), "max_samples")
    run.put("data.max_length", theirs.count("cutoff_len", 2048), "cutoff_len")
    if stage == "pt":
        run.put("data.long_rows", "split" if packs else "truncate")
        theirs.needless("Documents have no template.", "template", "default_system")
    else:
        comment = "this cuts a row's end, where LLaMA-Factory shortens prompt and answer alike"
        run.put("data.long_rows", "truncate", comment=comment)
        name = theirs.word("template")
        datasets.template(run, name, _TEMPLATES, "template")
        if prompt := theirs.text("default_system", _SYSTEM_PROMPTS.get(name, "")):
            run.put("data.system_prompt", prompt, "default_system")
        elif _WITH_OTHER_PROMPTS.fullmatch(name):
            said = f"Their {name} adds a system prompt. Give it if `check` does not show it."
            run.mark("data.system_prompt", said)
    if theirs.get("enable_thinking") is False:
        run.put("data.template_options", {"enable_thinking": False}, "enable_thinking")
    theirs.needless("Rows with reasoning are trained with it.", "enable_thinking")
    if theirs.on("train_on_prompt") and stage == "sft":
        run.put("data.train_on_prompt", True, "train_on_prompt")
    if theirs.on("disable_shuffling"):
        run.put("data.shuffle", False, "disable_shuffling")
    if theirs.on("mask_history"):
        said = "Every assistant turn is trained, unless it has `weight: 0`."
        theirs.lose(said, "mask_history")
        run.put("data.transform", None)
        run.mark("data.transform", f"mask_history is lost. {said} A transform can set that.")
    if theirs.word("mix_strategy") == "concat":
        theirs.needless("The sources are joined here too.", "mix_strategy")
    theirs.needless("It is off.", "train_on_prompt", "disable_shuffling", "mask_history")


def _adapter(run: Experiment) -> None:
    theirs, key = run.theirs, "finetuning_type"
    kind = theirs.word(key, "lora")
    run.put("adapter.type", kind if kind in ("lora", "oft") else "none", key)
    if kind not in ("lora", "oft", "full"):
        keys = theirs.matching("freeze_trainable_* freeze_extra_modules")
        run.lack("adapter.type", "frozen layers", key, *keys)
    for switch, feature in (
        ("use_llama_pro", "LLaMA Pro"),
        ("train_from_scratch", "random initial weights"),
    ):
        if theirs.on(switch):
            run.lack("adapter.type", feature, switch)
        theirs.needless("It is off.", switch)
    for tower in ("vision_tower", "multi_modal_projector", "language_model"):
        if theirs.on(f"freeze_{tower}") == (tower == "language_model"):
            theirs.lose(trainer.NO_IMAGES, f"freeze_{tower}")
        theirs.needless("The language model is trained, and no tower.", f"freeze_{tower}")

    settings = (
        "lora_* oft_* module_dropout use_rslora use_dora additional_target create_new_adapter"
    )
    if kind in ("lora", "oft") and not _initial_adapter(run, theirs):
        if kind == "lora":
            rank = theirs.count("lora_rank", 8)
            run.put("adapter.r", rank, "lora_rank")
            run.put("adapter.lora_alpha", theirs.count("lora_alpha") or 2 * rank, "lora_alpha")
            if theirs.has("lora_dropout"):
                run.put("adapter.lora_dropout", theirs.number("lora_dropout"), "lora_dropout")
            trainer.optional(run, {name: f"adapter.{name}" for name in ("use_rslora", "use_dora")})
        elif theirs.count("oft_rank"):
            run.put("adapter.r", theirs.count("oft_rank"), "oft_rank")
            run.put("adapter.oft_block_size", theirs.count("oft_block_size"), "oft_block_size")
        else:
            run.put("adapter.oft_block_size", theirs.count("oft_block_size", 32), "oft_block_size")
        trainer.targets(run, f"{kind}_target")
        if names := theirs.names("additional_target"):
            run.put("adapter.modules_to_save", names, "additional_target")
    said = "It has no effect with this kind of adapter, or with an initial one."
    theirs.needless(said, *theirs.matching(settings))


def _initial_adapter(run: Experiment, of: PeerConfig) -> bool:
    """Whether an adapter is trained further. They merge all others into the base first."""
    key = "adapter_name_or_path"
    names = of.names(key)
    last = "" if of.on("create_new_adapter") or not names else names.pop()
    if last:
        folder = f"{last}/{of.text('adapter_folder')}".rstrip("/")
        run.put("adapter.init_from", run.located(folder), key, "adapter_folder", of=of)
        if run.value("task.type") == "dpo":
            said = "The reference includes this adapter, where LLaMA-Factory's is the bare base."
            run.mark("adapter.init_from", said)
    if names:
        said = f"Merge {', '.join(names)} into the base with `merge`, and name that as model.name."
        of.lose(said, key)
        run.leave_open("model.name", said, run.value("model.name") or "FILL_IN")
    return bool(last)


def _translate_v1(run: Experiment) -> None:
    """Its newer format, which has a loop of its own and so other defaults."""
    theirs = run.theirs
    if not theirs.has("train_dataset"):
        _refuse_untrained(run)
    trainer.output(run, "outputs/run")
    trainer.model(run, "model", "model_revision")
    trainer.precision(run, {"bf16": "bfloat16"})
    _quantization(run, theirs.section("quant_config"), "name")
    listed = llamafactory_data.translate_v1(run)
    # The stage is a word of their command line, and shows only in the keys and the rows.
    pairs = theirs.matching("pref_*") or any("chosen" in one.columns for one in listed)
    is_classifier = theirs.word("model_class", "llm") != "llm"
    _task(run, "rm" if is_classifier else "dpo" if pairs else "sft", "model_class")
    _rows(run, "sft", packs=False)

    peft = theirs.section("peft_config")
    kind = peft.word("name", "none")
    run.put("adapter.type", "lora" if kind == "lora" else "none", "name", of=peft)
    if kind not in ("lora", "none"):
        run.lack("adapter.type", "frozen layers", *peft.values, of=peft)
    elif kind == "lora" and not _initial_adapter(run, peft):
        run.put("adapter.r", peft.count("r", 8), "r", of=peft)
        run.put("adapter.lora_alpha", peft.count("lora_alpha", 16), "lora_alpha", of=peft)
        run.put("adapter.lora_dropout", peft.number("lora_dropout", 0.05), "lora_dropout", of=peft)
        trainer.targets(run, "target_modules", peft)
        same = ("use_rslora", "use_dora", "modules_to_save")
        trainer.optional(run, {name: f"adapter.{name}" for name in same}, peft)

    engine, is_global = theirs.section("dist_config"), theirs.has("global_batch_size")
    size = "global_batch_size" if is_global else "micro_batch_size"
    sharing = theirs.count("cp_size") or 1
    batch.write(run, {size: theirs.count(size, 1)}, listed, sharing=sharing, is_global=is_global)
    theirs.needless("global_batch_size decides.", "micro_batch_size")
    if theirs.word("batching_strategy").startswith("dynamic"):
        theirs.lose("A step has a fixed number of examples.", "batching_strategy")
        run.mark("train.batch_size", "Their dynamic batches held more rows if these were short.")
    theirs.needless("Examples are always packed without padding.", "batching_strategy")
    trainer.length(run, "num_train_epochs", 3)
    trainer.optimizer(run, "optim", 1e-4, decay=0.01)
    if theirs.has("optim_config"):
        trainer.other_optimizer(run, "the one in optim_config", "optim_config")
    trainer.schedule(run, "lr_scheduler_type", "constant")
    if theirs.has("lr_scheduler_config"):
        theirs.lose("The schedules are constant, linear and cosine.", "lr_scheduler_config")
        run.mark("train.schedule", "Choose the one that is nearest to lr_scheduler_config.")
    trainer.intervals(run, theirs.number("num_train_epochs", 3), "early_stopping_steps")
    if engine.word("name").startswith("fsdp"):
        trainer.fsdp(run, "dist_config")
    trainer.deepspeed(run, "config_file", engine)
    engine.needless("It does not change the result.", *engine.matching("name dcp_path *_size"))
