import collections
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from launcher.data import prepare, shapes, sources, workers
from launcher.data.cache import Prepared
from launcher.errors import InputError
from tests import tiny

# With tiny.CHATML, an answer starts after 19 tokens and those of the prompt.
SHORT = {"prompt": "Q", "completion": "A"}
LONG_ANSWER = {"prompt": "Q", "completion": "A" * 50}
LONG_PROMPT = {"prompt": "Q" * 50, "completion": "A"}


def lines(examples):
    return [Path(examples.origin(i)).name for i in range(len(examples))]


def numbered(count):
    return [{"text": f"row {i}"} for i in range(count)]


def test_the_summary_counts_what_the_ranks_will_read(bench):
    path = bench.file([SHORT, LONG_ANSWER])
    summary, prepared = bench.summarize(path), bench.prepare(path)
    assert prepared.train.lengths.tolist() == [23, 72]
    assert prepared.train.label_counts.tolist() == [2, 51]
    assert prepared.eval is None
    counts = summary.examples, summary.tokens, summary.trained_tokens, summary.longest
    assert summary.exact
    assert counts == (2, 95, 53, 72)
    assert summary.example == [
        ("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", False),
        ("A<|im_end|>", True),
        ("\n", False),
    ]


@pytest.mark.parametrize(
    ("settings", "lengths", "counts"),
    [
        ({}, [23, 30], (1, 1, 1)),
        ({"train_on_prompt": True}, [23, 30, 30], (2, 0, 1)),
        ({"long_rows": "drop"}, [23], (0, 2, 1)),
    ],
)
def test_every_row_that_is_cut_or_left_out_is_counted(bench, settings, lengths, counts):
    path = bench.file([SHORT, LONG_ANSWER, LONG_PROMPT, SHORT | {"completion": " "}])
    summary = bench.summarize(path, max_length=30, **settings)
    assert (summary.truncated, summary.dropped, summary.unlabelled) == counts
    assert f"the first at {path}:2" in summary.warnings[0]
    train = bench.prepare(path, max_length=30, **settings).train
    assert train.lengths.tolist() == lengths
    assert train.label_counts.min() > 0


def test_long_rows_can_be_refused(bench):
    with pytest.raises(InputError, match=":2: the row has 72 tokens"):
        bench.prepare(bench.file([SHORT, LONG_ANSWER]), max_length=71, long_rows="refuse")


@pytest.mark.parametrize("split", ["train", "eval"])
def test_cutting_off_every_answer_is_refused(bench, split):
    files = {"train": bench.file([SHORT]), split: bench.file([LONG_PROMPT] * 3)}
    with pytest.raises(InputError, match=f"data.{split}: no row is left.*has 72 tokens.*Raise"):
        bench.summarize(max_length=30, **files)


def test_weights_repeat_or_thin_their_source(bench):
    weights = {"a": 1, "b": 2.5, "c": 0.2}
    train = [
        {"path": bench.file(numbered(10), f"{name}.jsonl"), "weight": weight}
        for name, weight in weights.items()
    ]
    origins = lines(bench.prepare(train).train)
    assert origins[:10] == [f"a.jsonl:{line}" for line in range(1, 11)]
    repeats = collections.Counter((o[0], n) for o, n in collections.Counter(origins).items())
    assert repeats == {("a", 1): 10, ("b", 2): 5, ("b", 3): 5, ("c", 1): 2}


def test_a_rows_split_never_changes_as_the_data_grows_or_moves(bench):
    def held_out(rows):
        prepared = bench.prepare(bench.file(rows), eval_size=0.2)
        assert len(prepared.train) + len(prepared.eval) == len(rows)
        return {rows[int(line.split(":")[1]) - 1]["text"] for line in lines(prepared.eval)}

    before, after = held_out(numbered(200)), held_out(numbered(400)[::-1])
    assert 25 < len(before) < 55
    assert before == {text for text in after if int(text.split()[1]) < 200}


def test_the_hash_that_decides_a_split_is_the_same_in_every_version():
    assert shapes.content_hash(shapes.parse(SHORT, {})) == 7950477116079183919


def test_a_number_of_rows_is_held_out_before_weights_repeat_the_rest(bench):
    path = bench.file(numbered(20))
    prepared = bench.prepare({"path": path, "weight": 2}, eval_size=5)
    assert (len(prepared.train), len(prepared.eval)) == (30, 5)
    assert not set(lines(prepared.train)) & set(lines(prepared.eval))
    with pytest.raises(InputError, match="holds out all of the 20 rows"):
        bench.prepare(path, eval_size=20)
    with pytest.raises(InputError, match="holds out none of the 20 rows"):
        bench.prepare(path, eval_size=1e-9)


def test_several_processes_write_the_same_bytes_as_one(bench, monkeypatch):
    monkeypatch.setattr(prepare, "_BATCH", 1000)
    path, written = bench.file(tiny.rows(200)), []
    for processes in (1, 3):
        monkeypatch.setattr(workers, "count", lambda _, processes=processes: processes)
        folder = bench.prepare(path, max_length=60, cache=bench.folder / str(processes)).folder
        written.append({p.name: p.read_bytes() for p in folder.glob("[!.]*") if p.is_file()})
    assert written[0] == written[1]


def test_workers_keep_to_the_cpus_that_slurm_granted(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert (workers.count(2**30), workers.count(1000)) == (4, 1)


def test_data_is_tokenized_once_however_many_ask_at_once(bench, monkeypatch):
    bench.use(tiny.tokenizer())
    pinned, writes, write = bench.pin(bench.file(tiny.rows(50))), [], prepare._write
    monkeypatch.setattr(prepare, "_write", lambda *args: writes.append(write(*args)))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: prepare.prepare(*pinned), range(4)))
    assert [len(result.train) for result in results] == [50] * 4
    assert len(writes) == 1


def test_what_a_killed_job_left_is_neither_used_nor_kept(bench):
    bench.use(tiny.tokenizer())
    pinned = bench.pin(bench.file([SHORT]))
    cache = pinned[2].cache
    leftover = cache.with_name(f".{cache.name}.0123abcd.partial")
    leftover.mkdir(parents=True)
    os.utime(leftover, (1, 1))
    assert not Prepared.exists(cache)
    assert len(prepare.prepare(*pinned).train) == 1
    assert not leftover.exists()


def test_changed_data_is_not_cached_under_its_old_key(bench):
    bench.use(tiny.tokenizer())
    pinned = bench.pin(bench.file([SHORT], "a.jsonl"))
    bench.file([SHORT, SHORT], "a.jsonl")
    with pytest.raises(InputError, match="has changed"):
        prepare.prepare(*pinned)


def test_a_cache_that_cannot_be_written_names_the_setting(bench):
    with pytest.raises(InputError, match=r"data\.cache: cannot write"):
        bench.prepare(bench.file([SHORT]), cache=Path(bench.file("", "file")) / "cache")


def test_large_data_is_estimated_from_a_sample_until_it_is_prepared(bench, monkeypatch):
    monkeypatch.setattr(sources, "LARGE", 1000)
    monkeypatch.setattr(prepare, "_SAMPLE", 600_000)
    monkeypatch.setattr(workers, "count", lambda _: 1)
    train = [{"path": bench.file(tiny.rows(3000)), "weight": 2}, bench.file(tiny.rows(10, 1))]
    estimate = bench.summarize(train, eval_size=0.2)
    assert not estimate.exact
    assert "estimated from" in estimate.notes[-1]
    assert not (bench.folder / "cache").exists()
    bench.prepare(train, eval_size=0.2)
    exact = bench.summarize(train, eval_size=0.2)
    assert exact.exact
    for count in ("examples", "eval_examples", "tokens", "trained_tokens"):
        assert getattr(estimate, count) == pytest.approx(getattr(exact, count), rel=0.15)
