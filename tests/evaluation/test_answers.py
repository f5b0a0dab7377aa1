"""A long prompt gets the answer of plain transformers, without a whole matrix of scores."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from launcher.evaluation import answers
from tests import tiny

HEADS, WIDTH = 4, 300
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 128,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
}


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.values = max(self.values, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        ("gemma2", {}),
        ("llama", {"rope_parameters": LONGROPE}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
    ids=["plain", "softcap-and-window", "longrope", "hybrid"],
)
def test_long_prompts_are_answered_alike(architecture, settings, tmp_path, monkeypatch):
    folder = tiny.model(tmp_path, architecture, **settings)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    ids, mask = torch.randint(3, tiny.VOCABULARY, (2, WIDTH)), torch.ones(2, WIDTH, dtype=int)
    mask[1, :50] = 0
    logits = []
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[:, -1]))
    expected = model.generate(ids, attention_mask=mask, max_new_tokens=4, do_sample=False)

    monkeypatch.setattr(answers, "_SCORES_AT_ONCE", 2 * HEADS * 32 * WIDTH)
    with Largest() as largest:
        found = answers._generate(model, [ids[0].tolist(), ids[1, 50:].tolist()], 4, ids.device)
    assert found == expected[:, WIDTH:].tolist()
    torch.testing.assert_close(logits[-4:], logits[:4])
    assert largest.values < HEADS * WIDTH**2  # One prompt's scores.


@pytest.mark.gpu
def test_a_gpu_gives_the_answers_of_a_cpu(llama, monkeypatch):
    model, prompts = AutoModelForCausalLM.from_pretrained(llama), [[*range(3, 99)], [5, 6, 7]]
    expected = answers._generate(model, prompts, 4, torch.device("cpu"))
    monkeypatch.setattr(answers, "_SCORES_AT_ONCE", 2 * HEADS * 32 * 96)
    assert answers._generate(model.cuda(), prompts, 4, torch.device("cuda")) == expected
