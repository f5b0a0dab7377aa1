from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.config import tree
from launcher.config.loading import load, load_resources
from launcher.errors import InputError

LEAST = "output: run\nmodel:\n  name: owner/model\ndata:\n  train: train.jsonl\n"
"""Five lines, so that what a test adds starts at line 6."""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text, name="run.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def config(more="", *overrides):
    return load(write(LEAST + more), overrides).config


def problems(text, *overrides):
    with pytest.raises(InputError) as raised:
        load(write(text), overrides)
    return raised.value.problems


def test_values_mean_what_people_mean_by_them():
    loaded = config(
        "train: {learning_rate: 2e-4, steps: 1e3, seed: 010, schedule: Linear}\n"
        "adapter: {lora_dropout: 5e-2, use_dora: yes, bias: none, rank_pattern: {q_proj: 4}}\n"
        "slurm:\n  time: 4:00:00\n  account: 007\n  qos: no\n  memory: 64GB\n"
        "  env: {X: 1, Y: no, Z: 1.10}\n  sbatch: {exclusive: true, comment: 0012}\n",
        "model.revision=1234e56",
    )
    assert (loaded.train.learning_rate, loaded.train.steps, loaded.train.seed) == (2e-4, 1000, 10)
    assert loaded.train.schedule == "linear"
    assert loaded.adapter.peft_options == {
        "lora_dropout": 0.05,
        "use_dora": True,
        "bias": "none",
        "rank_pattern": {"q_proj": 4},
    }
    slurm = loaded.slurm
    assert (slurm.time, slurm.account, slurm.qos, slurm.memory) == (14400, "007", "no", 64 << 30)
    assert slurm.env == {"X": "1", "Y": "no", "Z": "1.10"}
    assert slurm.sbatch == {"exclusive": True, "comment": "0012"}
    assert loaded.model.revision == "1234e56"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "  \n\n"),
        lambda text: text.replace("\n", "\t\n"),
        lambda text: text.replace(": ", ":\t"),
        lambda text: f"# Title\n---\n{text}...\n",
        lambda text: f"{text}---\n",
        lambda text: text.replace("true", "TRUE").rstrip(),
        lambda text: str(yaml.safe_load(text)),
    ],
)
def test_a_file_saved_another_way_is_the_same_config(save):
    text = LEAST + "train:\n  steps: 3\nmerge: true\n"
    assert load(write(save(text))).config == load(write(text)).config


def test_all_mistakes_come_at_once_in_the_order_of_the_file():
    found = problems(
        LEAST + "train:\n  batch_sise: 4\n  seed: 1\n  seed: 2\n  schedule: cosin\n"
        "  steps: 5\n  epochs: 2\n  warmup_steps: true\nlearning_rate: 0.1\n"
    )
    assert found == (
        'run.yaml:7: train.batch_sise: is not a known key. Did you mean "batch_size"?',
        'run.yaml:9: "seed" is given twice, first at run.yaml:8. Keep one.',
        "run.yaml:10: train.schedule: must be 'constant', 'linear' or 'cosine', not \"cosin\". "
        'Did you mean "cosine"?',
        "run.yaml:12: train.epochs: cannot be given with train.steps. Keep one.",
        'run.yaml:13: train.warmup_steps: must be a whole number, not "true".',
        'run.yaml:14: learning_rate: is not a known key. Did you mean "learning_rate" under '
        "`train:`?",
    )


def test_a_misspelt_key_is_not_also_reported_missing():
    assert problems(LEAST.replace("model:", "modle:")) == (
        'run.yaml:2: modle: is not a known key. Did you mean "model"?',
    )


def test_each_layer_wins_over_the_one_before_and_keeps_its_own_folder(tmp_path):
    write("slurm: {partition: a, account: b, setup: [one]}\noutput: out\n", "site/base.yaml")
    write("extends: base.yaml\nslurm:\n  partition: c\n  setup: [two]\n", "site/gpu.yaml")
    run = write(
        "extends: ../site/gpu.yaml\nmodel: {name: ./base}\ndata: {train: a/b}\n", "jobs/run.yaml"
    )
    loaded = load(run, ["slurm.nodes=2", "adapter.init_from=./first"])
    slurm = loaded.config.slurm
    assert (slurm.partition, slurm.account, slurm.setup, slurm.nodes) == ("c", "b", ["two"], 2)
    assert loaded.config.output == tmp_path / "site/out"
    assert loaded.config.model.name == str(tmp_path / "jobs/base")
    assert loaded.config.adapter.init_from == str(tmp_path / "first")
    assert loaded.place("slurm.partition") == f"{tmp_path}/site/gpu.yaml:3"
    assert loaded.place("slurm.nodes") == "command line"
    assert loaded.place("data.max_length") == "jobs/run.yaml:3"


def test_extends_in_a_circle_names_the_circle():
    write("extends: run.yaml\n", "site.yaml")
    (problem,) = problems(LEAST + "extends: site.yaml\n")
    assert problem.endswith("1: extends: goes in a circle: run.yaml -> site.yaml -> run.yaml.")


def test_a_name_is_a_path_if_it_exists_or_looks_like_one(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    monkeypatch.setenv("HOME", "/home/me")
    assert config().model.name == "owner/model"
    assert f"{tmp_path}/train.jsonl" in config().data.model_dump_json()
    assert f"{tmp_path}/rows/*" in config("", "data.train=rows/*").data.model_dump_json()
    assert config("", "output=$SCRATCH/a$b").output == Path("/scratch/me/a$b")
    assert config("", "output=~/a").output == Path("/home/me/a")
    (tmp_path / "owner/model").mkdir(parents=True)
    assert config().model.name == f"{tmp_path}/owner/model"


def test_an_override_of_steps_replaces_the_files_epochs():
    train = config("train: {epochs: 3}\n", "train.steps=5").train
    assert (train.steps, train.epochs) == (5, None)


def test_overrides_take_lists_and_leave_other_text_alone():
    loaded = config("", "adapter.target_modules=[q_proj, v_proj]", "slurm.constraint=a&b #c: d")
    assert loaded.adapter.peft_options == {"target_modules": ["q_proj", "v_proj"]}
    assert loaded.slurm.constraint == "a&b #c: d"


def test_only_an_explicit_null_turns_slurm_off():
    assert "run.yaml:6: slurm: is empty" in problems(LEAST + "slurm:\n#  nodes: 2\n")[0]
    assert "slurm: is empty" in problems(LEAST + "slurm: {nodes: 2}\n", "slurm=")[0]
    assert config("slurm: {}\n").slurm.nodes == 1
    assert config("slurm: {nodes: 2}\n", "slurm=null").slurm is None
    assert config("train:\nadapter:\n") == config()


@pytest.mark.parametrize("key", ["data.train", "output", "model", "model.new_tokens"])
def test_an_override_from_an_unset_shell_variable_does_not_keep_the_files_value(key):
    (problem,) = problems(LEAST, f"{key}=")
    assert problem.startswith(f"command line: {key}: ")
    assert problem.endswith("has no value.")


def test_merge_true_keeps_the_merge_options_of_a_site():
    assert config("merge: {slurm: {qos: low}}\n", "merge=true").merge.slurm.qos == "low"
    assert config("merge: {slurm: {qos: low}}\n", "merge=false").merge is None


def test_anchors_and_merge_keys_work():
    loaded = config("slurm: &a {qos: x, time: 90}\nmerge:\n  slurm: {<<: *a, time: 5m}\n")
    assert (loaded.merge.slurm.qos, loaded.merge.slurm.time) == ("x", 300)


def test_a_stored_config_loads_to_the_same_config():
    first = config(
        "adapter: {lora_dropout: 1e-5, target_modules: ['0', 'no']}\nmerge: true\n"
        "train: {learning_rate: 1e-5, checkpoint_interval: 90s}\n"
        "slurm: {time: 1-00:00:00, account: 007, memory: 1.5G, env: {A: 'null', B: ''}}\n"
    )
    stored = write(yaml.safe_dump(first.model_dump(mode="json")), "run/config.yaml")
    assert load(stored).config.model_dump() == first.model_dump()


@pytest.mark.parametrize(
    ("more", "overrides"),
    [
        ("slurm:\n  env: HF_TOKEN=hunter2\n", []),
        ("slurm:\n  env: [HF_TOKEN=hunter2]\n", []),
        ("slurm:\n  env: {HF_TOKEN: [hunter2]}\n", []),
        ("slurm:\n  env:\n    HF_TOKEN: 'hunter2\n", []),
        ("slurm:\n  env:\n    HF_TOKEN: *hunter2\n", []),
        ("slurm:\n  env:\n    HF_TOKEN: !hunter2 x\n", []),
        ("slurm:\n  env:\n    HF_TOKEN: !hunter2!x x\n", []),
        ("slurm:\n  env:\n  HF_TOKEN: hunter2\n", []),
        ("slurm: HF_TOKEN=hunter2\n", []),
        ("", ["slurm.evn.HF_TOKEN=hunter2"]),
        ("", ["slurm.env.HF_TOKEN:hunter2"]),
        ("", ["slurm.env.HF_TOKEN", "hunter2"]),
    ],
)
def test_no_error_shows_the_value_of_a_variable(more, overrides):
    assert "hunter2" not in str(problems(LEAST + more, *overrides))


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)
)
ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ALIAS_BOMB, "run.yaml:5: holds more than 10,000 values"),
        (ALIAS_TOWER, "nested more than 20 levels"),
        ("a: " + "[" * 100_000, "nested more than 20 levels"),
        ("a: &a [*a]", "run.yaml:1: no finished anchor"),
        ("#" * (tree.MAX_BYTES + 1), "too large for a config (over 256 KiB)"),
        ("a: !!python/object/apply:os.getcwd []", "run.yaml:1: YAML tags are not read"),
        (LEAST.encode("utf-16"), "run.yaml:1: is not UTF-8"),
        (LEAST + "train:\n\tsteps: 3\n", "run.yaml:7: is not valid YAML"),
        (LEAST + "---\noutput: b\n", "run.yaml:7: a second YAML document"),
        (LEAST.replace("output: ", "output:\xa0"), "run.yaml:1 has a no-break space"),
        ("- a\n", "run.yaml:1: must hold `key: value` lines"),
    ],
    ids=range(11),
)
def test_what_cannot_be_read_is_refused_with_its_cause(text, cause):
    assert cause in str(problems(text))


KEYS = "output model name data train eval slurm env merge adapter steps time engine extends <<"
WORDS = [
    *KEYS.split(),
    "",
    "~",
    "-1",
    "1e999",
    "true",
    "/",
    "\x00",
    "a.b",
    "~nobody/$X",
    "9" * 5000,
]
VALUES = st.recursive(
    st.sampled_from([*WORDS, None, True, 3, 0.5]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=5,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(KEYS.split()), min_size=1, max_size=2), VALUES)
def test_any_value_anywhere_gives_a_config_or_an_input_error(keys, value):
    for key in reversed(keys):
        value = {key: value}
    write(LEAST, "least.yaml")
    try:
        assert load(write(yaml.safe_dump({"extends": "least.yaml"} | value))).config.output.root
    except InputError as error:
        assert all(".yaml" in problem for problem in error.problems)


def test_merge_resources_come_from_a_site_file_or_a_whole_config():
    site = "slurm: {partition: gpu, account: 007, gpus_per_node: 8, nodes: 4}\n"
    resources = load_resources(write(site))
    assert (resources.partition, resources.account, resources.gpus_per_node) == ("gpu", "007", 0)
    resources = load_resources(write(LEAST + site + "merge: {slurm: {partition: cpu}}\n"))
    assert (resources.partition, resources.account) == ("cpu", "007")
    with pytest.raises(InputError, match="has no `slurm:` section"):
        load_resources(write(LEAST))


def test_a_templates_options_keep_their_types():
    """Qwen3's template asks `enable_thinking is false`, which the text "false" is not."""
    text = "data.template_options={enable_thinking: false, n: 3, effort: low, year: '2026'}"
    expected = {"enable_thinking": False, "n": 3, "effort": "low", "year": "2026"}
    assert config("", text).data.template_options == expected
