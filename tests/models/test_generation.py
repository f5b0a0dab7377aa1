"""A prompt gets the answer that plain transformers gives it alone, whatever its company."""

import random
from itertools import chain

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from launcher.models import generation, towers
from launcher.models.generation import Prompt, Sampling, TextGenerator
from tests import tiny
from tests.families import catalog

HEADS, WIDTH = 4, 300
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 128,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
}


def answers(model, prompts, most):
    return TextGenerator(model, []).generate([Prompt(ids, most) for ids in prompts])


def alone(model, prompt, stops):
    ids = torch.tensor([prompt.ids])
    options = {"max_new_tokens": prompt.most, "eos_token_id": stops, "do_sample": False}
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return tokens[0, ids.shape[1] :].tolist()


def prompts_of(lengths):
    draw = random.Random(0)
    return [
        Prompt([draw.randrange(3, tiny.VOCABULARY) for _ in range(length)], 2 + 3 * seed, seed)
        for seed, length in enumerate(lengths)
    ]


def in_batches(generator, prompts, rows):
    batches = generator.batches(prompts, 10_000, rows)
    found = (zip(b, generator.generate([prompts[n] for n in b]), strict=True) for b in batches)
    return [answer for _, answer in sorted(chain.from_iterable(found))]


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

    monkeypatch.setattr(generation, "_SCORES_AT_ONCE", 2 * HEADS * 32 * WIDTH)
    with Largest() as largest:
        found = answers(model, [ids[0].tolist(), ids[1, 50:].tolist()], 4)
    assert found == expected[:, WIDTH:].tolist()
    torch.testing.assert_close(logits[-4:], logits[:4])
    assert largest.values < HEADS * WIDTH**2  # One prompt's scores.


@pytest.mark.gpu
def test_a_gpu_gives_the_answers_of_a_cpu(llama, monkeypatch):
    model, prompts = AutoModelForCausalLM.from_pretrained(llama), [[*range(3, 99)], [5, 6, 7]]
    expected = answers(model, prompts, 4)
    monkeypatch.setattr(generation, "_SCORES_AT_ONCE", 2 * HEADS * 32 * 96)
    assert answers(model.cuda(), prompts, 4) == expected


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        ("gemma2", {}),
        ("gpt2", {}),
        ("mamba", {}),
        ("llama", {"rope_parameters": LONGROPE}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
    ids=["plain", "window", "learnt-positions", "recurrent", "longrope", "hybrid"],
)
def test_rows_leave_their_batch_and_get_the_answers_they_get_alone(
    architecture, settings, tmp_path
):
    model = AutoModelForCausalLM.from_pretrained(tiny.model(tmp_path, architecture, **settings))
    prompts, stops = prompts_of([30, 4, 140, 17, 9]), [*range(3, 30)]
    expected = [alone(model, prompt, stops) for prompt in prompts]
    rows = []
    model.get_input_embeddings().register_forward_hook(lambda *call: rows.append(len(call[2])))
    assert in_batches(TextGenerator(model, stops), prompts, 8) == expected
    assert max(rows) >= 4
    assert rows[-1] == 1


def test_on_a_cpu_short_prompts_are_not_padded_to_long_ones(llama):
    generator = TextGenerator(AutoModelForCausalLM.from_pretrained(llama), [2])
    prompts = [Prompt(range(length), 4) for length in [5, 400, 6, 380, 7, 8]]
    assert list(generator.batches(prompts, 10_000)) == [[1, 3, 5], [4, 2, 0]]


def test_a_model_that_padding_disturbs_answers_one_at_a_time(llama, capsys):
    model, prompts = AutoModelForCausalLM.from_pretrained(llama), prompts_of([30, 4, 17])
    expected = [alone(model, prompt, [2]) for prompt in prompts]
    model.model.register_forward_pre_hook(
        lambda _, args, inputs: (args, inputs | {"attention_mask": None}), with_kwargs=True
    )
    assert in_batches(TextGenerator(model, [2]), prompts, 8) == expected
    assert "one at a time" in capsys.readouterr().out


def test_a_sample_follows_from_its_seed_and_not_from_its_batch(llama):
    generator = TextGenerator(AutoModelForCausalLM.from_pretrained(llama), [2], Sampling(1, 0.9))
    prompts = prompts_of([30, 4, 17, 9])
    together = in_batches(generator, prompts, 4)
    assert together == in_batches(generator, prompts, 1) == in_batches(generator, prompts, 3)
    assert generator.generate([Prompt(prompts[3].ids, prompts[3].most, seed=9)]) != together[3:]


def test_samples_have_the_models_distribution_within_top_p(llama):
    model, ids, count = AutoModelForCausalLM.from_pretrained(llama), [5, 6, 7], 3000
    ordered, tokens = (
        (model(torch.tensor([ids])).logits[0, -1] / 0.2).softmax(0).sort(descending=True)
    )
    kept = int((ordered.cumsum(0) < 0.6).sum()) + 1
    expected = torch.zeros(tiny.VOCABULARY).scatter(0, tokens[:kept], ordered[:kept].detach())
    generator = TextGenerator(model, [], Sampling(0.2, 0.6))
    drawn = torch.tensor(generator.generate([Prompt(ids, 1, seed) for seed in range(count)]))
    found = drawn[:, 0].bincount(minlength=tiny.VOCABULARY) / count
    assert kept > 2
    assert not found[expected == 0].any()
    torch.testing.assert_close(found, expected / expected.sum(), atol=0.03, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", catalog.FAMILIES)
def test_every_family_answers_in_batches_as_alone(family, tmp_path):
    model = catalog.released(catalog.build(family, tmp_path), attn_implementation="eager")
    prompts, stops = prompts_of([30, 4, 17, 9]), [*range(3, 30)]
    expected = [alone(towers.text_generator(model), prompt, stops) for prompt in prompts]
    assert in_batches(TextGenerator(model, stops), prompts, 8) == expected
