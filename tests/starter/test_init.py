import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

import launcher
from launcher.api.workflows import init as workflow
from launcher.artifacts import hub
from launcher.checks import plan
from launcher.cluster import slurm
from launcher.config import marks
from launcher.config.loading import load
from launcher.data import cache_key, prepare, rows
from launcher.errors import InputError
from launcher.starter import from_data, survey, writing
from launcher.starter.slurm_section import slurm_lines
from tests import tiny
from tests.safety.commands import launch

PAIRS = [{"prompt": f"Q{n}", "chosen": "a", "rejected": "b"} for n in range(30)]
QUERIES = [{"query": f"Q{n}", "pos": [f"P{n}"], "neg": [f"N{n}"]} for n in range(30)]
ANSWERS = [{"question": f"Q{n}", "answer": f"A{n}"} for n in range(30)]


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny.encoder(tmp_path_factory.mktemp("bert"))


def started(data, model, name="run.yaml"):
    """The config that is written, and the keys of its marked lines."""
    if isinstance(data, list):
        data = tiny.write_jsonl(Path("rows.jsonl"), data)
    draft = from_data.draft(str(data), str(model), Path(name).absolute())
    writing.write_new(Path(name), writing.render(draft))
    return load(Path(name), ["data.cache=cache"]).config, {x.key for x in draft.lines if x.todo}


def counted(config):
    model = hub.pin_base(config)
    data = cache_key.pin(config, model)
    rows.check_rows(config, data)
    return prepare.summarize(config, model, data)


def test_the_command_writes_a_config_that_passes_check_and_imports_no_torch(tmp_path, llama):
    tiny.write_jsonl(Path("my rows #1.jsonl"), tiny.rows(200))
    (tmp_path / "site/torch").mkdir(parents=True)
    (tmp_path / "site/torch/__init__.py").write_text("raise SystemExit('torch was imported')")
    path = os.pathsep.join([str(tmp_path / "site"), str(Path(launcher.__file__).parents[1])])
    command = [sys.executable, "-m", "launcher", "init", "my rows #1.jsonl", "--model", llama]
    command += ["--output", "configs/a.yaml", "--json"]
    env = os.environ | {"PYTHONPATH": path, "PATH": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    said, text = json.loads(done.stdout), Path("configs/a.yaml").read_text()
    assert (said["todo"], said["settings"]["data.train"]) == ([], "../my rows #1.jsonl")
    assert "# slurm:" in text
    report = plan.check(load(Path("configs/a.yaml"), ["data.cache=cache"]).config)
    assert (report.data.examples, report.data.eval_examples) == (180, 20)
    assert f"the longest row has {report.data.longest} tokens" in text
    with pytest.raises(InputError, match="exists, and is left as it is"):
        launcher.init("my rows #1.jsonl", llama, output="configs/a.yaml")
    assert Path("configs/a.yaml").read_text() == text


@pytest.mark.ranks
def test_a_first_config_trains_and_its_merged_model_keeps_the_data_keys(tmp_path, llama):
    started([{"text": "a" * 600}, *ANSWERS], llama)
    keys = ["max_rows=12", "template=vicuna", "system_prompt=Be brief.", "long_rows=split"]
    words = ["submit", "run.yaml", "train.steps=1", "merge=true", "data.max_length=256"]
    done = launch(tmp_path, [*words, *(f"data.{key}" for key in [*keys, "cache=cache"])])
    assert done.code == 0, done
    tokenizer = AutoTokenizer.from_pretrained("runs/rows/merged")
    asked = [{"role": "user", "content": "Q"}]
    prompt = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    assert prompt == "Be brief. USER: Q ASSISTANT:"


@pytest.mark.parametrize(
    ("data", "model", "task"),
    [
        (PAIRS, "llama", "dpo"),
        (ANSWERS, "llama", "sft"),
        (ANSWERS, "bert", "embedding"),
        (QUERIES, "llama", "embedding"),
        (QUERIES, "classifier", "reranker"),
    ],
)
def test_the_task_follows_from_the_rows_and_the_model(llama, bert, data, model, task):
    if model == "classifier":
        folder = tiny.encoder(Path("classifier").absolute())
        settings = json.loads((folder / "config.json").read_text())
        settings["architectures"] = ["BertForSequenceClassification"]
        (folder / "config.json").write_text(json.dumps(settings))
    config, marked = started(data, {"llama": llama, "bert": bert}.get(model, model))
    assert (config.task.type, marked, counted(config).eval_examples) == (task, set(), 3)


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_task(llama):
    lines = ["\ufeffPrompt;Chosen;Rejected", "", *(";".join(row.values()) for row in PAIRS)]
    Path("pairs.CSV").write_bytes("\r\n".join(lines).encode())
    config, marked = started("pairs.CSV", llama)
    assert (config.task.type, marked, counted(config).examples) == ("dpo", set(), 27)


def test_a_folder_gives_its_own_held_out_split_whose_rows_fit_too(llama):
    Path("set").mkdir()
    tiny.write_jsonl(Path("set/train.jsonl"), ANSWERS)
    tiny.write_jsonl(Path("set/test.jsonl"), [{"question": "Q" * 900, "answer": "A"}])
    summary = counted(started("set", llama)[0])
    assert (summary.examples, summary.eval_examples, summary.truncated) == (30, 1, 0)


def test_a_subset_and_a_split_are_given_as_in_a_config(llama):
    for subset, count in {"a": 30, "b": 20}.items():
        Path("set", subset).mkdir(parents=True)
        tiny.write_jsonl(Path("set", subset, "train.jsonl"), ANSWERS[5:count])
        tiny.write_jsonl(Path("set", subset, "test.jsonl"), ANSWERS[: count // 10])
    summary = counted(started("{path: set, subset: b, split: 'train[3:]'}", llama)[0])
    assert (summary.examples, summary.eval_examples) == (12, 2)


@pytest.mark.parametrize(
    ("data", "held_out"),
    [(ANSWERS[:9], 0), ([{"question": "Say it", "answer": f"A{n}"} for n in range(40)], 4)],
)
def test_the_split_leaves_rows_to_train_on(llama, data, held_out):
    assert counted(started(data, llama)[0]).eval_examples == held_out


def test_rows_beyond_the_model_are_split_or_marked(llama):
    config, marked = started([{"text": "a" * 5000}], llama)
    assert (counted(config).trained_tokens, marked) == (5000, set())
    config, marked = started([*ANSWERS, {"question": "Q", "answer": "A" * 5000}], llama, "b.yaml")
    summary = counted(config)
    assert (summary.truncated, summary.dropped, marked) == (0, 1, {"data.long_rows"})


def test_a_long_row_beyond_the_sample_is_not_cut(llama, monkeypatch):
    monkeypatch.setattr(survey, "MOST_ROWS", 20)
    summary = counted(started([*ANSWERS, {"question": "Q", "answer": "A" * 900}], llama)[0])
    assert (summary.truncated, summary.dropped) == (0, 1)
    assert "at least 20 rows" in Path("run.yaml").read_text()


def test_a_column_is_put_to_use_but_never_left_out_unasked(llama):
    data = [{"Ask: me": f"Q{n}", "reply": "A", "correct": n % 2 == 0} for n in range(20)]
    config, marked = started(data, llama)
    assert config.data.columns == {"prompt": "Ask: me", "completion": "reply"}
    assert marked == {"data.columns", "data.ignore_columns"}
    with pytest.raises(InputError, match="speaks against learning"):
        counted(config)
    loaded = load(Path("run.yaml"))
    warned = [text.partition(":")[0] for text in marks.still_marked(loaded.config, loaded.place)]
    assert warned == ["data.columns"]
    Path("b.yaml").write_text(Path("run.yaml").read_text().replace("# ignore_c", "ignore_c"))
    assert counted(load(Path("b.yaml"), ["data.cache=cache"]).config).examples == 18


def test_without_the_model_the_length_is_called_a_guess():
    config, marked = started([{"question": "Q", "answer": "word " * 600}], "not/fetched")
    assert (config.data.max_length, config.long_rows, marked) == (2048, "refuse", {"model.name"})
    assert "# a guess" in Path("run.yaml").read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("rows.jsonl", None, None), "Give the data and a model"),
        (("rows.jsonl", None, Path("a.yml")), "Give it alone"),
        (("row.jsonl", "a/b", None), 'no such file.*"rows.jsonl"'),
        (("rows.jsonl", "./model", None), "--model: "),
        (("{path: rows.jsonl, weight: 2}", "a/b", None), "a mapping has a path"),
        (("empty.jsonl", "a/b", None), "has no rows"),
        (("${HOME}.jsonl", "a/b", None), "for a variable"),
    ],
)
def test_a_mistake_leaves_no_file(arguments, said):
    for name, content in {"rows": ANSWERS, "empty": [], "${HOME}": ANSWERS}.items():
        tiny.write_jsonl(Path(f"{name}.jsonl"), content)
    with pytest.raises(InputError, match=said):
        workflow.init(*arguments, None, Path("run.yaml"))
    assert not Path("run.yaml").exists()


def test_overrides_without_a_file_point_to_init():
    with pytest.raises(InputError, match=r"output=\.\.\.: is an override.*launcher init"):
        load(Path("output=runs/a"), ["model.name=m"])


SINFO = """cpu* up 2-00:00:00 90 (null)
debug up 30:00 2 gpu:h100:8(S:0-1)
closed down infinite 64 gpu:h100:8
gpu up 3:00:00 3 gpu:a100:4(S:0-1),shard:a100:16
gpu up 3:00:00 9 gpu:1g.10gb:7
"""


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (None, ["gpu", 1, 1, "a100", "3:00:00"]),
        (6, ["gpu", 2, 3, "a100", "3:00:00"]),
        (16, ["debug", 2, 8, "h100", "0:30:00"]),
    ],
)
def test_the_partition_has_the_gpus_and_is_meant_for_work(monkeypatch, gpus, expected):
    monkeypatch.setattr(slurm, "command", lambda *_: SINFO)
    assert [line.value for line in slurm_lines(gpus) if not line.off] == expected


def test_slurm_accepts_the_suggested_section(cluster, llama, tmp_path):
    data, file = tiny.write_jsonl(tmp_path / "rows.jsonl", ANSWERS), tmp_path / "run.yaml"
    words = ["init", str(data), "--model", str(llama), "--gpus", "4", "--output", str(file)]
    cluster.run(sys.executable, "-m", "launcher", *words)
    asked = yaml.safe_load(file.read_text())["slurm"]
    assert asked == {
        "partition": "batch",
        "nodes": 2,
        "gpus_per_node": 2,
        "gpu_type": "absent",
        "time": "4:00:00",
    }
    script = (
        "import pathlib, sys; from launcher.config.loading import load;"
        "from launcher.cluster.admission import check_request;"
        "check_request(load(pathlib.Path(sys.argv[1])).config); print('accepted')"
    )
    assert cluster.run(sys.executable, "-c", script, str(file)).strip() == "accepted"


@pytest.mark.slow
def test_every_real_sample_passes_check(real_data, tmp_path):
    model = tiny.model(tmp_path / "model", max_position_embeddings=2**16)
    tasks = {"chat": "sft", "dolly": "sft", "fedit": "sft", "gsm8k": "sft", "preference": "dpo"}
    samples = [(real_data / name, "sft") for name in ("fedit", "gsm8k")]
    for name, task in (tasks | {"retrieval": "embedding"}).items():
        files = (real_data / name).rglob("*.json*")
        samples += [(file, task) for file in files if "corpus" not in file.name]
    assert len(samples) > 20
    for number, (path, task) in enumerate(samples):
        config, marked = started(path, model, f"{number}.yaml")
        data = plan.check(config).data
        assert (config.task.type, data.truncated, data.dropped, marked) == (task, 0, 0, set()), path
        assert data.eval_examples or data.examples < 10, path
