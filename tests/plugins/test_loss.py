"""`task.loss`, with the functions of the example."""

import shutil

import pytest
import torch
from torch.nn import functional

from launcher.errors import InputError
from launcher.plugins import pin
from launcher.sizing import chunks
from launcher.stages import worker
from launcher.tasks.token_loss import TokenLoss
from tests import reference, tiny
from tests.driver import ROOT
from tests.ranks import on_ranks
from tests.safety.commands import launch
from tests.training import runs

LOSSES = ROOT / "examples/plugins/custom_loss/losses.py"


def focal(logits, labels):
    plain = functional.cross_entropy(logits, labels, reduction="none")
    return (1 - logits.softmax(1)[range(len(labels)), labels]) ** 2 * plain


def smoothed(logits, labels):
    plain = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)
    return plain + 1e-4 * logits.exp().sum(1).log() ** 2


def ends_count_double(logits, labels):
    weights = torch.ones(len(labels))
    weights[[0, -1]] = 2
    return weights * functional.cross_entropy(logits, labels, reduction="none")


def by_reference(run, of_example):
    def objective(model, tokenizer, rows):
        batch = reference.padded(tokenizer, rows)
        if rows is runs.HELD_OUT:  # The held-out loss stays the cross-entropy.
            return model(**batch).loss
        labels = batch.pop("labels")[:, 1:]
        pairs = zip(model(**batch).logits[:, :-1], labels, labels >= 0, strict=True)
        return torch.cat([of_example(z[on], y[on]) for z, y, on in pairs]).mean()

    return runs.by_reference(run, objective=objective)


def _in_small_chunks(world, run):
    chunks.LOGITS, chunks.LEAST_ROWS = 1, 16
    return worker.train(run, world, runs.Control())


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("loss", "engine"),
    [
        (focal, "zero3"),
        (smoothed, "zero3"),
        pytest.param(smoothed, "fsdp", marks=pytest.mark.slow),
        pytest.param(ends_count_double, "ddp", marks=pytest.mark.slow),
    ],
)
def test_two_ranks_match_one_process_and_the_reference(llama, tmp_path, loss, engine):
    sections = {"task": {"loss": f"{LOSSES}:{loss.__name__}"}, "train": {"steps": 4}}
    one = runs.new_run(tmp_path / "one", llama, engine={"token_budget": 4096}, **sections)
    assert runs.train(one)
    runs.assert_matches_reference(one, by_reference(one, loss))
    two = runs.new_run(tmp_path / "two", llama, **sections)
    runs.use(two, engine)
    assert on_ranks(2, _in_small_chunks, two) == [True, True]
    runs.assert_same_run(two, one)


@pytest.mark.ranks
def test_a_preempted_run_resumes_with_the_code_that_it_began_with(llama, tmp_path):
    mine = shutil.copy(LOSSES, tmp_path / "mine.py")
    with mine.open("a") as file:
        file.write(
            "import random\ndef noisy(row):\n"
            "    return row | {'prompt': row['prompt'] + random.choice('?!.')}\n"
        )
    sections = {"task": {"loss": f"{mine}:dft"}, "data": {"transform": f"{mine}:noisy"}}
    unbroken, run = (runs.new_run(tmp_path / name, llama, **sections) for name in "ab")
    assert runs.train(unbroken)
    assert not runs.train(run, stop_after_lines=3)
    mine.write_text("raise SystemExit('edited')")
    shutil.rmtree(run.plan().data.cache)
    runs.prepare(run.config(), run.plan().model, run.plan().data)
    assert runs.train(run)
    runs.assert_same_run(run, unbroken, tolerance=0)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("tokens.logprobs", "mine.py:3: AttributeError.*\n    return tokens.logprobs"),
        ("-tokens.log_probs.mean()", r"mine.py:2: loss must .* returned shape \(\)"),
        ("None", "returned NoneType"),
        ("tokens.log_probs.log()", "not finite"),
        ("tokens.log_probs.detach()", "has no gradient"),
        ("(0 * tokens.log_probs).sqrt()", "gradient that is not finite"),
        ("-tokens.log_probs / len(tokens.labels)", "depend on the micro-batches"),
        ("-tokens.log_probs * torch.rand(len(tokens.labels))", "depend on the micro-batches"),
    ],
)
def test_a_faulty_loss_is_refused(tmp_path, body, problem):
    (tmp_path / "mine.py").write_text(f"import torch\ndef loss(tokens):\n    return {body}\n")
    with pytest.raises(InputError, match=problem):
        TokenLoss(pin(f"{tmp_path}/mine.py:loss"), 50)


def test_a_loss_may_leave_out_all_the_tokens_that_it_is_tried_on(tmp_path):
    (tmp_path / "mine.py").write_text("loss = lambda t: -t.log_probs * (t.positions >= 80)")
    assert not TokenLoss(pin(f"{tmp_path}/mine.py:loss"), 50).reads_logits


def test_logits_are_kept_only_for_a_loss_that_reads_them():
    reads = [TokenLoss(pin(f"{LOSSES}:{name}"), 50).reads_logits for name in ("dft", "smoothed")]
    assert reads == [False, True]


@pytest.mark.ranks
def test_an_error_in_the_job_shows_the_users_line_and_is_not_retried(llama, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch.distributed as dist\ndef loss(tokens):\n"
        "    assert tokens.counts.max() < 7 or dist.get_rank() == 0, 'too long'\n"
        "    return -tokens.log_probs\n"
    )
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b" * 9}] * 4)
    (tmp_path / "run.yaml").write_text(
        f"output: run\nmodel: {{name: {llama}}}\ndata: {{train: rows.jsonl, cache: cache}}\n"
        "task: {loss: 'mine.py:loss'}\nengine: {ranks_per_node: 2}\n"
    )
    done = launch(tmp_path, "submit run.yaml")
    assert done.code == 1, done
    [attempt] = runs.RunFolder(tmp_path / "run").record("train").attempts
    assert "mine.py:3: AssertionError: too long" in attempt.fault.message
