"""`init --from`, on configs that are written here in the peers' formats."""

import json
from pathlib import Path

import pytest
import yaml

from launcher.api.workflows import init as workflow
from launcher.checks import plan
from launcher.config.loading import load
from launcher.config.marks import still_marked
from launcher.errors import InputError
from tests import tiny
from tests.safety.commands import launch

AXOLOTL = {
    "base_model": "org/Llama-3-8B-Instruct",
    "datasets": [{"path": "org/chats", "type": "chat_template"}],
    "adapter": "lora",
    "lora_r": 4,
    "lora_alpha": 12,
    "lora_target_linear": True,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "learning_rate": "3e-4",
}
FACTORY = {"model_name_or_path": "org/Qwen3-4B", "dataset": "faq", "template": "qwen3"}
ALPACA = [{"instruction": f"Count to {n}.", "input": "", "output": "No."} for n in range(40)]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workflow, "slurm_lines", lambda _: [])
    Path("data").mkdir()
    Path("data/faq.json").write_text(json.dumps(ALPACA))
    Path("data/wiki.txt").write_text("A line.\n")
    describe(faq={"file_name": "faq.json"}, wiki={"file_name": "wiki.txt"})


def describe(**datasets):
    Path("data/dataset_info.json").write_text(json.dumps(datasets))


class Imported:
    def __init__(self, settings, gpus=4, output="run.yaml"):
        source, self.path = Path("theirs.yml"), Path(output)
        source.write_bytes(settings if type(settings) is bytes else yaml.dump(settings).encode())
        self.path.unlink(missing_ok=True)
        written = workflow.init(None, None, source, gpus, self.path)
        self.text, self.said = written.text, json.dumps(written.public(), default=str)
        self.fates = {one.key: one.fate for one in written.draft.fates}
        self.lost = {one.key: one.note for one in written.draft.fates if one.fate == "lost"}
        self.marked = {line.key for line in written.draft.lines if line.todo}

    def config(self, *overrides):
        return load(self.path, overrides).config

    def __getitem__(self, key):
        section, name = key.split(".")
        return getattr(getattr(self.config(), section), name)


def assert_has(run, expected):
    assert {key: run[key] for key in expected} == expected


def test_axolotls_defaults_are_written_out():
    run = Imported(AXOLOTL)
    train = {"batch_size": 24, "epochs": 1, "learning_rate": 3e-4, "warmup_ratio": 0.03, "seed": 42}
    assert_has(run, {f"train.{key}": value for key, value in train.items()})
    assert_has(run, {"data.max_length": 512, "data.long_rows": "drop", "train.schedule": "cosine"})
    assert_has(run, {"adapter.r": 4, "adapter.lora_alpha": 12, "data.train": "org/chats"})
    assert not run.marked
    assert not run.lost


def test_llama_factorys_defaults_are_written_out(tmp_path):
    run = Imported(FACTORY)
    train = {"batch_size": 32, "epochs": 3, "learning_rate": 5e-5, "schedule": "linear"}
    assert_has(run, {f"train.{key}": value for key, value in train.items()})
    assert_has(run, {"adapter.r": 8, "adapter.lora_alpha": 16, "data.max_length": 2048})
    assert run["data.train"] == str(tmp_path / "data/faq.json")
    assert not run.marked


STOPPING = {"eval_steps": 5, "val_set_size": 0.1, "early_stopping_patience": 2}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (AXOLOTL | {"context_parallel_size": 2}, {"train.batch_size": 12}),
        (AXOLOTL | {"adapter": None}, {"adapter.type": "none"}),
        (AXOLOTL | {"adapter": "qlora", "load_in_4bit": True}, {"model.quantize": "nf4"}),
        (AXOLOTL | {"rl": "dpo", "rl_beta": 0.3}, {"task.type": "dpo", "task.beta": 0.3}),
        (AXOLOTL | {"max_steps": 70, "num_epochs": 2}, {"train.steps": 70, "train.epochs": None}),
        (AXOLOTL | {"val_set_size": 50, "evals_per_epoch": 3}, {"train.evals_per_epoch": 3}),
        (AXOLOTL | {"cosine_min_lr_ratio": 0.1}, {"train.min_learning_rate": 3e-5}),
        (AXOLOTL | {"lr_scheduler": "constant", "warmup_steps": 9}, {"train.warmup_steps": 0}),
        (AXOLOTL | {"chat_template": "mistral_v1"}, {"data.template": "mistral_v1"}),
        (AXOLOTL | {"deepspeed": "configs/zero2.json"}, {"engine.config": "zero2"}),
        (AXOLOTL | STOPPING, {"train.early_stopping": 2, "train.keep_best": True}),
        (
            AXOLOTL | {"unfrozen_parameters": ["^model.language_model.*", "^lm_head.*"]},
            {"adapter.type": "lora"},
        ),
        (
            AXOLOTL | {"datasets": [{"path": "org/books", "type": "completion"}]},
            {"data.long_rows": "split"},
        ),
        (FACTORY | {"lora_rank": 32}, {"adapter.lora_alpha": 64}),
        (FACTORY | {"max_samples": 7, "val_size": 4}, {"data.max_rows": 7, "data.eval_size": 4}),
        (FACTORY | {"loraplus_lr_ratio": 16}, {"train.loraplus_ratio": 16}),
        (
            FACTORY | {"lora_target": "q_proj, v_proj"},
            {"adapter.target_modules": ["q_proj", "v_proj"]},
        ),
        (
            FACTORY | {"template": "qwen2_vl"},
            {"data.system_prompt": "You are a helpful assistant."},
        ),
        (FACTORY | {"report_to": "wandb", "run_name": "a: #1"}, {"trackers.name": "a: #1"}),
        (
            FACTORY | {"val_size": 0.1, "eval_steps": 5, "early_stopping_steps": 2},
            {"train.early_stopping": 2, "train.keep_best": False},
        ),
        (
            {"model": "org/m", "train_dataset": "org/d", "peft_config": {"name": "lora"}},
            {
                "train.schedule": "constant",
                "train.weight_decay": 0.01,
                "adapter.lora_dropout": 0.05,
            },
        ),
    ],
)
def test_a_setting_keeps_its_meaning(settings, expected):
    assert_has(Imported(settings), expected)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (AXOLOTL | {"sample_packing": True}, "train.batch_size"),
        (AXOLOTL | {"optimizer": "muon"}, "train.learning_rate"),
        (AXOLOTL | {"lr_scheduler": "rex"}, "train.schedule"),
        (AXOLOTL | {"chat_template": "tokenizer_default_fallback_chatml"}, "data.template"),
        (AXOLOTL | {"chat_template": "alpaca"}, "data.template"),
        (AXOLOTL | {"base_model": "org/gemma-3-1b-pt", "chat_template": "gemma3"}, "data.template"),
        (AXOLOTL | {"default_system_message": "Be brief."}, "data.system_prompt"),
        (AXOLOTL | {"datasets": [{"path": "org/d", "type": "oasst"}]}, "data.train"),
        (FACTORY | {"model_name_or_path": "org/DeepSeek-R1-Distill-Qwen-7B"}, "data.template"),
        (FACTORY | {"model_name_or_path": "org/LFM2-1B", "template": "lfm2"}, "data.system_prompt"),
        (FACTORY | {"dataset": "wiki", "stage": "pt", "packing": False}, "data.train"),
        (FACTORY | {"mask_history": True}, "data.transform"),
    ],
)
def test_a_guess_is_marked_and_warned_of_until_it_is_overridden(settings, key):
    run = Imported(settings)
    assert run.marked == {key}
    loaded = load(run.path)
    [warning] = still_marked(loaded.config, loaded.place)
    assert warning.startswith(f"{key}: is marked TODO")
    loaded = load(run.path, [f"{key}={json.dumps(run[key], default=lambda one: one.path)}"])
    assert not [*still_marked(loaded.config, loaded.place)]


def test_without_the_number_of_gpus_the_batch_is_marked_and_check_says_so(llama):
    run = Imported(FACTORY | {"model_name_or_path": str(llama), "template": "chatml"}, gpus=None)
    loaded = load(run.path, ["data.cache=cache"])
    assert loaded.config.train.batch_size == 8
    warnings = plan.check(loaded.config, place=loaded.place).warnings
    line = next(n for n, text in enumerate(run.text.split("\n"), 1) if " batch_size: " in text)
    assert warnings[0].startswith(f"run.yaml:{line}: train.batch_size: is marked TODO: This is for")


def test_packed_rows_become_as_many_examples_as_fill_them(llama):
    tiny.write_jsonl(Path("chats.jsonl"), [{"text": "x" * 99}] * 60)  # 100 tokens with EOS.
    settings = {"base_model": str(llama), "sample_packing": True, "sequence_len": 1000}
    run = Imported(
        AXOLOTL | settings | {"datasets": [{"path": "chats.jsonl", "type": "completion"}]}
    )
    assert run["train.batch_size"] == 2 * 3 * 4 * 10
    assert not run.marked


def test_every_key_is_accounted_for():
    more = {"tf32": True, "wandb_name": None, "neftune_noise_alpha": 5, "of_next_year": 1}
    run = Imported(AXOLOTL | more)
    expected = dict.fromkeys([*AXOLOTL, "datasets.0.path", "datasets.0.type"], "carried")
    expected |= {"tf32": "needless", "wandb_name": "needless"}
    assert run.fates == expected | {"neftune_noise_alpha": "lost", "of_next_year": "lost"}
    assert "# - neftune_noise_alpha: The launcher lacks NEFTune." in run.text


@pytest.mark.parametrize(
    ("settings", "feature", "choice"),
    [
        (AXOLOTL | {"rl": "kto"}, "KTO", "task.type=sft"),
        (AXOLOTL | {"unfrozen_parameters": ["^lm_head"]}, "frozen layers", "adapter.type=lora"),
        (FACTORY | {"stage": "dpo", "pref_loss": "ipo"}, "loss ipo", "task.type=dpo"),
        (FACTORY | {"stage": "ppo"}, "PPO", "task.type=dpo"),
    ],
)
def test_another_objective_is_trained_only_if_the_user_chooses_it(settings, feature, choice):
    run = Imported(settings)
    with pytest.raises(InputError, match=f"{feature}, which the launcher lacks"):
        run.config()
    key, value = choice.split("=")
    assert getattr(run.config(choice), key.split(".")[0]).type == value


def test_images_are_named_as_lost():
    columns = {"messages": "turns", "images": "pictures"}
    describe(faq={"file_name": "faq.json", "formatting": "sharegpt", "columns": columns})
    run = Imported(FACTORY)
    assert "images" in run.lost["dataset.faq.columns.images"]
    assert run.marked == {"data.train"}
    assert (
        "images" in Imported(AXOLOTL | {"processor_type": "AutoProcessor"}).lost["processor_type"]
    )


def test_remote_code_stays_off_and_no_secret_is_copied():
    token = "hf_" + "a1B2" * 9
    secrets = {"hf_hub_token": token, "output_dir": f"runs/{token}", token: 1}
    run = Imported(FACTORY | secrets | {"trust_remote_code": True})
    assert run.config("output=o").model.trust_remote_code is False
    assert "trust_remote_code" in run.lost
    assert token not in run.text + run.said


def test_dataset_info_gives_files_columns_and_hub_names(tmp_path):
    tiny.write_jsonl(Path("data/qa.jsonl"), [{"q": "Why?", "a": "So.", "system": "unread"}])
    describe(
        qa={"file_name": "qa.jsonl", "columns": {"prompt": "q", "response": "a"}},
        hub={"hf_hub_url": "org/rows", "subset": "en", "split": "dev"},
    )
    data = Imported(FACTORY | {"dataset": "qa, hub"}, output="deep/er/run.yaml").config().data
    local, hub = data.sources("train")
    assert local.path == str(tmp_path / "data/qa.jsonl")
    assert local.columns == {"prompt": "q", "completion": "a"}
    assert data.ignore_columns == ["system"]
    assert (hub.path, hub.subset, hub.split) == ("org/rows", "en", "dev")


def test_a_dataset_that_is_not_described_is_left_to_fill_in():
    run = Imported(FACTORY | {"dataset": "faq,faqs"})
    assert run.marked == {"data.train"}
    assert 'Did you mean "faq"?' in run.lost["dataset"]
    with pytest.raises(InputError, match=r"data\.train: is required"):
        run.config()


def test_a_file_from_windows_gives_the_same_config():
    text = yaml.dump(AXOLOTL).replace("\n", "\r\n\r\n")
    assert Imported(text.encode("utf-8-sig")).text == Imported(AXOLOTL).text


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (
            "base_model: a/b\nadapter: lora\nlora_r: many\n",
            "theirs.yml:3: lora_r: must be a number",
        ),
        ("base_model: a/b\nmicro_batch_size: 0\n", "theirs.yml:2: micro_batch_size: must be at"),
        ("base_model: a/b\nlearning_rate: 0\n", "theirs.yml:2: learning_rate: must be greater"),
        ("base_model: a/b\ndatasets: [3]\n", "theirs.yml:2: datasets.0: must be a mapping"),
        ("- base_model\n", "must be one YAML document"),
        ("output: o\nmodel: {name: a/b}\n", "is not a training config"),
        ("model_name_or_path: a/b\ndataset_name: c/d\n", "docs/migrating.md"),
        ("model_name_or_path: a/b\ntemplate: qwen\nexport_dir: e\n", "trains nothing"),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_nothing_is_written(text, problem):
    with pytest.raises(InputError, match=problem):
        Imported(text.encode())
    assert not Path("run.yaml").exists()


@pytest.mark.ranks
def test_submit_points_to_the_import_whose_result_passes_check(tmp_path, llama):
    settings = {"base_model": str(llama), "datasets": [{"path": "data/faq.json", "type": "alpaca"}]}
    Path("theirs.yml").write_text(yaml.dump(AXOLOTL | settings | {"optimizer": "adamw_8bit"}))
    refused = launch(tmp_path, "submit theirs.yml")
    assert refused.code == 2, refused
    assert refused.err.count("error:") == 1
    assert "launcher init --from theirs.yml" in " ".join(refused.err.split())
    done = launch(tmp_path, "init --from theirs.yml --gpus 1")
    assert done.code == 0, done
    assert "Lost:\n  optimizer: " in done.out
    checked = launch(tmp_path, "check run.yaml data.cache=cache slurm=null")
    assert checked.code == 0, checked
    assert "### Instruction:" in checked.out


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["axolotl", "llamafactory"])
def test_the_peers_own_examples_pass_check_on_a_tiny_model(real_data, tmp_path, peer):
    llama = tiny.model(tmp_path / "llama", max_position_embeddings=8192)
    pairs = [{"prompt": f"Q{n}", "chosen": "a", "rejected": "b"} for n in range(60)]
    rows = {"sft": "data/faq.json", "dpo": tiny.write_jsonl(Path("pairs.jsonl"), pairs)}
    examples = sorted((real_data / "configs" / peer).glob("*.y*ml"))
    assert examples
    for example in examples:
        run = Imported(example.read_bytes())
        task = yaml.safe_load(run.text)["task"]["type"]
        config = run.config(f"model.name={llama}", f"data.train={rows[task]}", "data.cache=cache")
        assert plan.check(config).steps > 0, example.name
