"""Each family trains and merges as under plain PEFT, and has a row in the docs."""

import json
import re

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from launcher.runs.folder import RunFolder, Setup
from tests import tiny
from tests.driver import ROOT, Run
from tests.families.catalog import FAMILIES, build
from tests.families.plain import Plain
from tests.matrix import slow_except

pytestmark = pytest.mark.ranks

PAGE = ROOT / "docs" / "models.md"
TOLERANCE = 1e-5
BATCH = 4
NEVER = r"vis(ion|ual)|audio|multi_?modal|indexer|cross_attn|router|(\.|expert_)gate\.|lm_head"
ROUTED = r"(?<!shared_)experts\."

CASES = [(name, False) for name in FAMILIES]
CASES += [(name, True) for name, family in FAMILIES.items() if family.experts]
QUICK = [("Mistral Small 3", False), ("gpt-oss", True), ("Falcon-H1", False), ("Qwen4-MoE", False)]


def trained(folder, base, **sections):
    sections = {"merge": True} | sections
    sections["train"] = {"batch_size": BATCH, "learning_rate": 1e-2, "checkpoint_steps": 1}
    run = Run(folder, base, steps=2, data={"shuffle": False}, **sections)
    run.forks = True
    run.submit()
    return run


def assert_trained_like_plain_peft(run, base, **options):
    rows, held_out = tiny.rows(2 * BATCH), tiny.rows(5, seed=1)
    first, second = (line for line in run.lines() if "loss" in line)
    before, after = (line["eval_loss"] for line in run.lines() if "eval_loss" in line)
    assert first["loss"] == close(Plain(base, **options).loss(rows[:BATCH]))

    early, late = sorted(run.path.glob("checkpoints/step-*"))[-2:]
    plain = Plain(base, early, **options)
    assert second["loss"] == close(plain.loss(rows[BATCH:]))
    gradients = plain.gradients(rows[BATCH:])
    assert [name for name, one in gradients.items() if one is None or not one.any()] == []
    assert second["grad_norm"] == close(torch.cat([g.flatten() for g in gradients.values()]).norm())
    moments = load_file(late / "optimizer.safetensors")
    assert len(moments) == len(gradients) == len(run.adapter())
    assert [key for key, one in moments.items() if not one.any()] == []

    assert after == close(Plain(base, run.path / "adapter", **options).loss(held_out))
    assert abs(after - before) > 100 * TOLERANCE


def close(value):
    return pytest.approx(value.item(), rel=TOLERANCE)


@torch.no_grad()
def assert_merged_like_plain_peft(run, base):
    merged, row = run.path / "merged", tiny.rows(1)[0]
    expected = Plain(base, run.path / "adapter").logits(row)
    assert (Plain(merged).logits(row) - expected).norm() <= TOLERANCE * expected.norm()
    assert layout(merged) == layout(base)


def layout(folder):
    settings = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    return settings["architectures"], {key: one.shape for key, one in tensors.items()}


@pytest.mark.parametrize(("name", "experts"), slow_except(QUICK, CASES))
def test_a_family_trains_and_merges(name, experts, tmp_path, request):
    base = build(name, tmp_path / "base")
    run = trained(tmp_path, base, adapter={"experts": True} if experts else {})
    assert_trained_like_plain_peft(run, base)
    assert_merged_like_plain_peft(run, base)
    keys = list(run.adapter())
    assert [key for key in keys if re.search(NEVER, key)] == []
    assert any(re.search(ROUTED, key) for key in keys) == experts
    if not experts:
        layers = {re.search(r"([a-z]\w*)[.\d]*\.lora_", key)[1] for key in keys}
        kind = ["multimodal"] * (FAMILIES[name].outer is not None)
        kind += ["mixture"] * FAMILIES[name].experts
        cells = [name, f"`{layout(base)[0][0]}`", ", ".join(kind), batching(run)]
        assert_documented([*cells, ", ".join(sorted(layers))], request)


def batching(run):
    return RunFolder(run.path).read("setup", Setup).batching.mode


def assert_documented(cells, request):
    row = f"| {' | '.join(cells)} |"
    if request.config.option.write_docs:
        with FileLock(request.config.cache.mkdir("families") / "lock"):
            head, rule, rest = PAGE.read_text().partition("|---|---|---|---|---|\n")
            table, gap, tail = rest.partition("\n\n")
            rows = {line.split("|")[1].strip().lower(): line for line in [*table.splitlines(), row]}
            PAGE.write_text(head + rule + "\n".join(rows[key] for key in sorted(rows)) + gap + tail)
    assert row in PAGE.read_text().splitlines(), "Run this test with --write-docs."


def test_the_docs_list_only_families_that_are_tested():
    table = PAGE.read_text().partition("|---|---|---|---|---|\n")[2].partition("\n\n")[0]
    assert {line.split("|")[1].strip() for line in table.splitlines()} == set(FAMILIES)
