"""Tiny random checkpoints of current model families, each in the layout of its release.

Windows are shorter than a row, and norms, biases and routers have unequal values, because mistakes
would hide otherwise.
"""

import copy
from dataclasses import dataclass, field

from tests import tiny

_TEXT = {
    "vocab_size": tiny.VOCABULARY + 13,  # The spare rows are for the tokens of images.
    "bos_token_id": 0,
    "pad_token_id": 0,
    "eos_token_id": 2,
    "initializer_range": 0.1,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
}
_IMAGE = tiny.VOCABULARY
_WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _LINEAR | {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
_ROUTED = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_SHARED = _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 16}
_GROUPED = _ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "q_lora_rank": 20,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_DEEPSEEK = _GROUPED | _LATENT | {"first_k_dense_replace": 1}
_INDEXER = {"index_topk": 12, "index_head_dim": 16, "index_n_heads": 16}
_QWEN4 = _DELTA | {
    "layer_types": ["linear_attention", "indexed_attention"],
    "hc_lowrank": 8,
    "indexer_n_heads": 16,
    "indexer_head_dim": 8,
    "indexer_budget": 16,
}
_PER_LAYER = {"vocab_size_per_layer_input": _TEXT["vocab_size"], "hidden_size_per_layer_input": 8}
_GEMMA4 = _WINDOW | _PER_LAYER | {"global_head_dim": 16, "hidden_size_per_layer_input": 0}
_SHARING = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARING |= {"layer_types": _WINDOW["layer_types"] * 2}
_NEMOTRON = {
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "ssm_state_size": 4,
    "n_groups": 2,
    "chunk_size": 16,
    "num_hidden_layers": 3,
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 16}
_QWEN_IMAGES = {
    "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [0]},
    "image_token_id": _IMAGE,
    "video_token_id": _IMAGE + 1,
    "vision_start_token_id": _IMAGE + 2,
    "vision_end_token_id": _IMAGE + 3,
}
_GEMMA4_IMAGES = {
    "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8},
    "image_token_id": _IMAGE,
    "video_token_id": _IMAGE + 1,
    "audio_token_id": _IMAGE + 2,
}
_GEMMA4_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA4_AUDIO |= {"output_proj_dims": 16}
_PIXTRAL = {"vision_config": _TOWER | {"model_type": "pixtral"}, "image_token_index": _IMAGE}


def _rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | settings}


_MROPE = _rope(mrope_section=[2, 1, 1])
_INTERLEAVED = _rope(mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=1.0)


@dataclass(frozen=True)
class Family:
    model_type: str
    text: dict = field(default_factory=dict)
    """The language model's settings, besides those that all have."""
    outer: dict | None = None
    """Those of a multimodal release, around its language model's."""
    experts: bool = False
    """Whether it has routed experts."""

    def config(self, **text):
        from transformers import AutoConfig

        settings = _TEXT | self.text | text
        if self.outer is not None:
            tied = {key: settings[key] for key in ["tie_word_embeddings"] if key in settings}
            settings = self.outer | tied | {"text_config": settings}
        return AutoConfig.for_model(self.model_type, **copy.deepcopy(settings))

    @property
    def auto_class(self):
        import transformers

        kind = "CausalLM" if self.outer is None else "ImageTextToText"
        return getattr(transformers, f"AutoModelFor{kind}")


def _mixture(model_type, text, outer=None):
    return Family(model_type, text, outer, experts=True)


FAMILIES = {
    "Llama 3": Family("llama"),
    "Qwen2.5": Family("qwen2"),
    "Qwen3": Family("qwen3"),
    "Gemma 2": Family("gemma2", tiny.ARCHITECTURES["gemma2"]),
    "Gemma 3 text": Family("gemma3_text", _WINDOW),
    "Gemma 3n text": Family(
        "gemma3n_text",
        _WINDOW
        | _PER_LAYER
        | _SHARING
        | {"laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    ),
    "GLM-4": Family("glm4"),
    "Phi-4": Family("phi3"),
    "Phi-4-mini": Family(
        "phi3",
        {"original_max_position_embeddings": 60}
        | _rope(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[1.0, 2.0, 4.0, 8.0]),
    ),
    "Ministral 8B": Family("ministral", _WINDOW),
    "OLMo 3": Family("olmo3", _WINDOW),
    "SmolLM3": Family("smollm3", {"no_rope_layer_interval": 2}),
    "Command A": Family("cohere2", _WINDOW),
    "GPT-2": Family("gpt2"),
    "Mixtral": _mixture("mixtral", _LOCAL),
    "Qwen3-MoE": _mixture("qwen3_moe", _ROUTED | {"num_experts": 4}),
    "MiniMax-M2": _mixture("minimax_m2", _LOCAL),
    "DeepSeek-V3": _mixture("deepseek_v3", _DEEPSEEK),
    "GLM-4.5": _mixture("glm4_moe", _GROUPED),
    "GLM-4.7-Flash": _mixture("glm4_moe_lite", _DEEPSEEK),
    "gpt-oss": _mixture("gpt_oss", _LOCAL | _WINDOW),
    "DeepSeek-V3.2": _mixture("deepseek_v32", _DEEPSEEK | _INDEXER),
    "GLM-5": _mixture("glm_moe_dsa", _DEEPSEEK | _INDEXER),
    "DeepSeek-V4": _mixture(
        "deepseek_v4",
        _ROUTED
        | _INDEXER
        | {"n_routed_experts": 4, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 8}
        | {"q_lora_rank": 20, "o_groups": 2, "o_lora_rank": 8, "partial_rotary_factor": 0.5}
        | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}
        | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}}
        | {"mlp_layer_types": ["hash_moe", "moe"]},
    ),
    "Mamba 2": Family("mamba2", {"num_heads": 8, "state_size": 4, "n_groups": 2, "chunk_size": 16}),
    "Bamba": Family("bamba", _MAMBA | {"attn_layer_indices": [1]}),
    "Jamba": _mixture(
        "jamba",
        {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
        | {"mamba_d_state": 4, "mamba_dt_rank": 4},
    ),
    "Falcon-H1": Family("falcon_h1", _MAMBA | {"mamba_d_ssm": 64}),
    "Nemotron-H": Family(
        "nemotron_h",
        _NEMOTRON | {"layers_block_type": ["linear_attention", "full_attention", "mlp"]},
    ),
    "Nemotron 3": _mixture(
        "nemotron_h",
        _NEMOTRON
        | _GROUPED
        | {"layers_block_type": ["linear_attention", "full_attention", "moe"]}
        | {"moe_shared_expert_intermediate_size": 16},
    ),
    "Granite 4 H dense": Family(
        "granitemoehybrid",
        _MAMBA | _LINEAR | {"num_local_experts": 0, "shared_intermediate_size": 48},
    ),
    "Granite 4 H": _mixture(
        "granitemoehybrid", _MAMBA | _LINEAR | _LOCAL | {"shared_intermediate_size": 16}
    ),
    "LFM2": Family("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "LFM2-MoE": _mixture(
        "lfm2_moe",
        _ROUTED
        | {"layer_types": ["conv", "full_attention"], "num_experts": 4}
        | {"num_dense_layers": 1},
    ),
    "LFM3": Family(
        "lfm3",
        _WINDOW | {"num_hidden_layers": 3, "layer_types": ["conv", *_WINDOW["layer_types"]]},
    ),
    "OLMo hybrid": Family("olmo_hybrid", _DELTA),
    "Qwen3-Next": _mixture("qwen3_next", _DELTA | _SHARED),
    "Kimi Linear": _mixture(
        "kimi_linear",
        _LATENT
        | _LINEAR
        | {"moe_intermediate_size": 24, "num_experts": 4, "num_experts_per_token": 2}
        | {"linear_head_dim": 8, "linear_num_heads": 4, "q_lora_rank": None},
    ),
    "Gemma 3": Family(
        "gemma3",
        _WINDOW,
        {"vision_config": _TOWER, "image_token_index": _IMAGE, "mm_tokens_per_image": 4},
    ),
    "Gemma 4": Family("gemma4", _GEMMA4, _GEMMA4_IMAGES),
    "Gemma 4 E": Family(
        "gemma4",
        _GEMMA4 | _PER_LAYER | _SHARING,
        _GEMMA4_IMAGES | {"audio_config": _GEMMA4_AUDIO},
    ),
    "Gemma 4 MoE": _mixture(
        "gemma4",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 24},
        _GEMMA4_IMAGES,
    ),
    "Gemma 4 unified": Family(
        "gemma4_unified",
        _WINDOW | {"global_head_dim": 16},
        _GEMMA4_IMAGES
        | {"vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}},
    ),
    "Llama 3.2 Vision": Family(
        "mllama",
        {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        {
            "vision_config": _TOWER
            | {"num_global_layers": 1, "attention_heads": 2, "vision_output_dim": 32}
            | {"intermediate_layers_indices": [0]},
            "image_token_index": _TEXT["vocab_size"],
        },
    ),
    "Llama 4": _mixture(
        "llama4",
        {"num_local_experts": 4, "intermediate_size": 24, "intermediate_size_mlp": 48}
        | {"no_rope_layer_interval": 2, "attention_chunk_size": 16, "floor_scale": 16},
        {
            "vision_config": _TOWER
            | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
            "image_token_index": _IMAGE,
        },
    ),
    "Mistral Small 3": Family("mistral3", {"model_type": "mistral"}, _PIXTRAL),
    "Ministral 3": Family("mistral3", {"model_type": "ministral3"}, _PIXTRAL),
    "Mistral Small 4": _mixture(
        "mistral3", _DEEPSEEK | {"model_type": "mistral4", "head_dim": 16}, _PIXTRAL
    ),
    "Muse Glimmer": Family(
        "muse_glimmer",
        _WINDOW,
        {
            "vision_config": _TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
            "out_hidden_size": 64,
            "projector_hidden_size": 16,
            "image_token_id": _IMAGE,
            "video_token_id": _IMAGE + 1,
        },
    ),
    "Qwen2.5-VL": Family("qwen2_5_vl", _MROPE, _QWEN_IMAGES),
    "Qwen3-VL": Family("qwen3_vl", _INTERLEAVED, _QWEN_IMAGES),
    "Qwen3-VL-MoE": _mixture(
        "qwen3_vl_moe", _INTERLEAVED | _ROUTED | {"num_experts": 4}, _QWEN_IMAGES
    ),
    "Qwen3.5": Family("qwen3_5", _DELTA | _INTERLEAVED, _QWEN_IMAGES),
    "Qwen3.5 tied": Family(
        "qwen3_5", _DELTA | _INTERLEAVED | {"tie_word_embeddings": True}, _QWEN_IMAGES
    ),
    "Qwen3.5-MoE": _mixture("qwen3_5_moe", _DELTA | _INTERLEAVED | _SHARED, _QWEN_IMAGES),
    "Qwen4": Family("qwen4", _QWEN4 | _INTERLEAVED, _QWEN_IMAGES),
    "Qwen4-MoE": _mixture("qwen4_moe", _QWEN4 | _INTERLEAVED | _SHARED, _QWEN_IMAGES),
}


def build(name, folder, **text):
    """Save that family's float32 checkpoint with a tokenizer, and return the folder."""
    import torch

    family = FAMILIES[name]
    torch.manual_seed(0)
    model = family.auto_class.from_config(family.config(**text))
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith("tid2eid"):  # DeepSeek-V4's table from tokens to experts.
                tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
            elif tensor.is_floating_point() and (tensor.ndim == 1 or not tensor.any()):
                tensor.add_(torch.randn_like(tensor), alpha=0.1)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def released(folder, **options):
    """The model in that folder, as the class that its config.json names."""
    import torch
    import transformers

    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    return getattr(transformers, name).from_pretrained(folder, **options).eval()
