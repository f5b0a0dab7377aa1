"""Where the adapter goes, compared with plain PEFT on the released class, and its gradients."""

import re
from functools import cache

import peft
import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from launcher.artifacts.pinned import PinnedModel
from launcher.checks.dry_run import examine
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.models import shrunken
from launcher.models.loading import load
from launcher.models.tensors import saved_tensors
from launcher.training.adapter import AdapterFormat
from tests.families import catalog
from tests.matrix import slow_except

ATTENTION = {f"self_attn.{one}_proj" for one in "qkvo"}
MLP = ["gate_proj", "up_proj", "down_proj"]
MIXTURES = [name for name, family in catalog.FAMILIES.items() if family.experts]
NEVER = re.compile(r"vis|audio|index|\.router|\.gate\.|expert_gate|lm_head")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @cache
    def built(name, **settings):
        return pinned(catalog.build(name, tmp_path_factory.mktemp("family"), **settings))

    return built


def pinned(folder):
    return PinnedModel(name="base", revision=None, path=folder, fingerprint="")


def config(task="sft", **adapter):
    sections = {"task": {"type": task}, "adapter": adapter}
    return Config(output="run", model={"name": "base"}, data={"train": "rows"}, **sections)


def planned(model, init_from=None, older=False, **adapter):
    return examine(config(**adapter), model, init_from, [], older=older).targets


def left_out(targets):
    return {part.reason: set(part.modules) for part in targets.left_out}


def stored(model, folder, **adapter):
    """The adapter's first tensors, and plain PEFT's for the config that a run would store."""
    ours, _ = load(config(**adapter), model, None, [], CPU, (), planned(model, **adapter))
    AdapterFormat.of(ours, ours).config.save_pretrained(folder)
    settings = peft.PeftConfig.from_pretrained(folder)
    settings.inference_mode = False
    return saved_tensors(ours), peft.get_peft_model(catalog.released(model.path), settings)


def shapes(tensors):
    return {key: one.shape for key, one in tensors.items()}


def learning(model):
    """The LoRA factors that a row of text gives a gradient."""
    torch.manual_seed(0)
    ids = torch.randint(3, 200, (1, 48))
    model.train()(input_ids=ids, use_cache=False).logits.square().mean().backward()
    factors = ((name, one) for name, one in model.named_parameters() if "lora_B" in name)
    return {name: one.grad is not None and bool(one.grad.any()) for name, one in factors}


@pytest.mark.parametrize(
    ("name", "experts"),
    slow_except(
        [("DeepSeek-V3.2", None), ("Llama 3.2 Vision", None), ("Qwen3-Next", True)],
        [*((name, None) for name in catalog.FAMILIES), *((name, True) for name in MIXTURES)],
    ),
)
def test_plain_peft_finds_the_same_targets_and_all_of_them_learn(family, tmp_path, name, experts):
    ours, plain = stored(family(name), tmp_path, experts=experts)
    assert shapes(ours) == shapes(peft.get_peft_model_state_dict(plain))
    assert all(learning(plain).values())
    assert not [key for key in ours if NEVER.search(key)]
    stacks = [n for n, one in plain.named_parameters() if one.ndim == 3 and ".experts." in n]
    assert sum(".experts." in key for key in ours) == (2 * len(stacks) if experts else 0)


def test_an_adapter_type_that_cannot_exclude_modules_is_kept_off_the_towers(family, tmp_path):
    options = {"type": "road", "group_size": 8, "target_modules": ["q_proj"]}
    ours, plain = stored(family("Gemma 3"), tmp_path, **options)
    assert len(ours) == 4 and shapes(ours) == shapes(peft.get_peft_model_state_dict(plain))


def test_an_older_run_keeps_idle_adapters_only_if_they_change_the_model(family):
    model, key = family("DeepSeek-V3.2"), "self_attn.indexer.wk"
    assert key not in planned(model, older=True).adapted
    assert key in planned(model, older=True, init_lora_weights=False).adapted


def test_a_long_list_of_names_does_not_become_one_that_peft_takes_for_experts(family, tmp_path):
    names = [f"layers.{n}.mlp.shared_experts.{one}" for n in range(1, 8) for one in MLP]
    ours, plain = stored(family("GLM-4.5", num_hidden_layers=9), tmp_path, target_modules=names)
    assert len(ours) == 2 * 21 and shapes(ours) == shapes(peft.get_peft_model_state_dict(plain))


@pytest.mark.parametrize(
    ("task", "kind"),
    slow_except(
        [("sft", "lora"), ("embedding", "road"), ("reranker", "lora")],
        [(t, k) for t in ("sft", "embedding", "reranker") for k in ("lora", "oft", "hra", "road")],
    ),
)
def test_an_ordinary_model_starts_bit_for_bit_as_under_all_linear(family, tmp_path, task, kind):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = family("Llama 3", **sizes, head_dim=32)
    base = catalog.released(model.path)
    if task != "sft":
        settings = AutoConfig.for_model("bert", **sizes, num_hidden_layers=2, num_labels=1)
        auto = AutoModel if task == "embedding" else AutoModelForSequenceClassification
        (base := auto.from_config(settings)).save_pretrained(tmp_path)
        model = pinned(tmp_path)
    ours, _ = load(config(task, type=kind), model, None, [], CPU)
    options = {"peft_type": kind.upper(), "target_modules": "all-linear"}
    options |= {"task_type": "SEQ_CLS"} if task == "reranker" else {}
    torch.manual_seed(0)
    plain = peft.get_peft_model(
        base, peft.get_peft_config(options | {"r": 16} if kind == "lora" else options)
    )
    ours, plain = (
        {key: one for key, one in tensors.items() if "layer" in key}
        for tensors in (saved_tensors(ours), peft.get_peft_model_state_dict(plain))
    )
    assert len(ours) >= 12
    torch.testing.assert_close(ours, plain, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Jamba", {"no_gradient": {"mamba.dt_proj"}, "router": {"feed_forward.router"}}),
        ("Falcon-H1", {"unsupported": {"mamba.out_proj"}}),
        ("Gemma 4 MoE", {"router": {"router.proj"}}),
        ("DeepSeek-V4", {"unsupported": {"self_attn.o_a_proj"}}),
    ],
)
def test_the_plan_says_why_a_projection_is_left_out(family, name, expected):
    assert left_out(planned(family(name))).items() >= expected.items()


def test_a_module_that_only_long_rows_reach_is_adapted(family, monkeypatch):
    monkeypatch.delitem(shrunken._CAPS, r"compress\w*_(rate|ratio)")
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    (settings := catalog.FAMILIES["DeepSeek-V4"].config(compress_rates=rates)).architectures = None
    settings.save_pretrained(folder := family("DeepSeek-V4").path / "long")
    assert planned(pinned(folder)).adapted["self_attn.compressor.kv_proj"] == 2


def test_all_linear_keeps_experts_and_routers_but_not_what_never_learns(family, tmp_path):
    model = family("DeepSeek-V3.2")
    ours, plain = stored(model, tmp_path, target_modules="all-linear")
    settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    before = peft.get_peft_model(catalog.released(model.path), settings)
    everything = shapes(peft.get_peft_model_state_dict(before))
    expected = {key: shape for key, shape in everything.items() if "indexer" not in key}
    assert shapes(ours) == shapes(peft.get_peft_model_state_dict(plain)) == expected != everything
    assert plain.active_peft_config.alpha_pattern == before.active_peft_config.alpha_pattern != {}


def test_the_key_for_experts_overrules_what_names_imply(family):
    model, fused = family("Qwen3-Next"), {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    shared = {f"mlp.shared_expert.{one}" for one in MLP}
    assert planned(model, target_modules=MLP).adapted.keys() == shared | fused
    assert planned(model, target_modules=MLP, experts=False).adapted.keys() == shared
    first = planned(model, target_modules=["out_proj"], layers_to_transform=[0], experts=True)
    assert first.adapted == dict.fromkeys(["linear_attn.out_proj", *fused], 1)
    dense = family("Llama 3")
    assert planned(dense, experts=True) == planned(dense)


class Listed(nn.Module):
    """Experts as transformers 4 and models with their own code keep them."""

    def __init__(self, settings):
        super().__init__()
        width, count = settings.hidden_size, settings.num_local_experts
        self.chooser = nn.Linear(width, count)
        self.mlps = nn.ModuleList(
            nn.ModuleDict({"w_in": nn.Linear(width, 8), "w_out": nn.Linear(8, width)})
            for _ in range(count)
        )

    def forward(self, x):
        weight, chosen = self.chooser(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            own, mlp = chosen == number, self.mlps[number]
            y[own] = mlp.w_out(mlp.w_in(x[own]).relu())
        return y * weight[..., None]


def test_experts_that_are_modules_obey_the_same_key(family, monkeypatch):
    model = family("Mixtral", num_local_experts=24)
    monkeypatch.setattr(
        "transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock", Listed
    )
    experts = {"mlp.mlps.*.w_in": 48, "mlp.mlps.*.w_out": 48}
    off, on = planned(model), planned(model, experts=True, use_dora=True)
    assert off.adapted.keys() == ATTENTION and on.adapted == off.adapted | experts
    assert left_out(off) == {"experts": set(experts), "router": {"mlp.chooser"}}


def test_a_list_loses_what_never_learns_and_otherwise_keeps_its_words(family):
    model = family("Llama 3.2 Vision")
    targets = planned(model, target_modules=["q_proj", "fc1"])
    assert targets.adapted == {"self_attn.q_proj": 2}
    assert left_out(targets)["no_gradient"] == {"cross_attn.q_proj"}
    assert planned(model, target_modules=["self_attn.q_proj"]).options == {}


@pytest.mark.parametrize(
    ("name", "adapter", "said"),
    [
        ("DeepSeek-V4", {"target_modules": ["o_a_proj", "kv_proj"]}, "self_attn.o_a_proj cannot"),
        ("Falcon-H1", {"target_modules": ["out_proj"]}, "mamba.out_proj cannot be adapted"),
        ("Llama 3.2 Vision", {"target_modules": ["fc1"]}, "nothing is left.*vision_model"),
        ("Llama 3.2 Vision", {"modules_to_save": ["fc1"]}, "only in a tower"),
        ("DeepSeek-V3.2", {"target_modules": ["wk"]}, "nothing is left.*indexer.wk"),
        ("Mixtral", {"experts": True, "lora_dropout": 0.1}, "lora_dropout: .*experts to false"),
        ("Mixtral", {"experts": True, "use_dora": True}, "use_dora: .*experts to false"),
        ("Mixtral", {"experts": True, "type": "hra"}, "only LoRA"),
        ("Mixtral", {"experts": False, "target_parameters": ["down_proj"]}, "is false, but"),
        ("Mixtral", {"experts": False, "target_modules": ["w2"]}, "adapter.experts turns off"),
    ],
)
def test_targets_that_cannot_work_are_refused(family, name, adapter, said):
    with pytest.raises(InputError, match=said):
        planned(family(name), **adapter)


def test_an_adapter_that_breaks_the_forward_pass_is_refused_with_the_place(family, monkeypatch):
    def forward(self, x):
        return self.down_proj(self.up_proj(x)) * len(self.up_proj._parameters["weight"])

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", forward)
    with pytest.raises(InputError, match=r"fails in model\.layers\.0\.mlp: .*exclude_modules"):
        planned(family("Llama 3"))
    assert "mlp.down_proj" in planned(family("Llama 3"), exclude_modules=["up_proj"]).adapted


def test_a_model_of_which_no_copy_runs_is_not_refused(family, monkeypatch):
    monkeypatch.setattr(shrunken, "MOST_PARAMETERS", 0)
    found = examine(config(), family("DeepSeek-V3.2"), None, [])
    assert "the job will be the first to try it" in found.warnings[0]
    assert left_out(found.targets).keys() == {"experts", "router", "indexer"}


def test_a_first_adapters_targets_may_be_repeated_in_any_words(family, tmp_path):
    model = family("Qwen3-Next")
    settings = peft.LoraConfig(target_modules=MLP)
    peft.get_peft_model(catalog.released(model.path), settings).save_pretrained(tmp_path)
    first = pinned(tmp_path)
    assert planned(model, first, target_modules=MLP, experts=True).experts
    with pytest.raises(InputError, match=r"differ from those of .* in self_attn\.q_proj"):
        planned(model, first, target_modules=[*MLP, "q_proj"])
    with pytest.raises(InputError, match=r"adapter\.experts: .* has adapters on the routed"):
        planned(model, first, experts=False)


def test_a_fused_state_space_kernel_does_not_bypass_the_adapter(family, monkeypatch):
    model = family("Bamba")
    ours, weights = load(config(), model, None, [], CPU)
    for parameter in ours.parameters():
        weights.place(parameter, CPU)
    monkeypatch.setattr(
        "transformers.models.bamba.modeling_bamba.mamba2_split_conv1d_scan_combined",
        lambda x, *_, outproj_weight, **__: x[..., : outproj_weight.shape[1]] @ outproj_weight.T,
    )
    plain = peft.get_peft_model(
        catalog.released(model.path), peft.LoraConfig(target_modules=["in_proj", "out_proj"])
    )
    assert not all(learning(plain).values())
    assert all(learning(ours).values())


@pytest.mark.parametrize(
    ("model_type", "kernel", "quantize"),
    [("mamba", "mamba_inner_fn", None), ("mamba2", "mamba2_split_conv1d_scan_combined", "nf4")],
)
def test_a_fused_kernel_gets_no_adapted_or_packed_weight(
    model_type, kernel, quantize, tmp_path, monkeypatch
):
    """Mamba's takes `x_proj`, which is adapted. Both take `out_proj`, which PEFT refuses."""
    tried = catalog.Family(model_type, catalog.FAMILIES["Mamba 2"].text)
    monkeypatch.setitem(catalog.FAMILIES, "tried", tried)
    settings = Config(
        output="run", model={"name": "base", "quantize": quantize}, data={"train": "rows"}
    )
    ours, weights = load(settings, pinned(catalog.build("tried", tmp_path)), None, [], CPU)
    for parameter in ours.parameters():
        weights.place(parameter, CPU)
    monkeypatch.setattr(
        f"transformers.models.{model_type}.modeling_{model_type}.{kernel}",
        lambda *_, **__: pytest.fail("The fused kernel was called."),
    )
    assert all(learning(ours).values())


def test_a_backward_pass_that_fails_without_the_adapter_too_refuses_nothing(family, monkeypatch):
    def forward(self, x):
        return self.down_proj(self.up_proj(x)).sigmoid().mul_(2)

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", forward)
    monkeypatch.setattr(shrunken, "checkpoint", lambda f, *a, use_reentrant, **k: f(*a, **k))
    assert "the job will be the first" in examine(config(), family("Llama 3"), None, []).warnings[0]
