"""Only known model files are copied, into a merge and into the result of full fine-tuning."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from launcher.errors import InputError
from launcher.merging import known, stage
from launcher.merging.report import read_complete
from tests.merging import cases
from tests.training import runs

STRAYS = [
    *("customers.csv", "hf_token.txt", "license_key.txt", "my_config.json", "my_processor.json"),
    *("secrets.env", "token.json", "train.py", "vocab_of_customers.txt"),
]
EXTRAS = ["LICENSE.txt", "NOTICE", "USE_POLICY.md", "preprocessor_config.json"]


def plant(folder, files):
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "{}")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def base(bases, tmp_path):
    return shutil.copytree(bases("llama"), tmp_path / "base")


@pytest.mark.parametrize("beside", ["base", "adapter"])
def test_stray_files_stay_behind_and_are_named_only_to_the_user(base, lora, beside, tmp_path):
    expected = {*EXTRAS, *(path.name for path in base.iterdir())}
    adapter = shutil.copytree(lora, tmp_path / "adapter")
    plant(tmp_path / beside, [*STRAYS, *EXTRAS, "trainer_state.json"])
    job = cases.job(adapter, tmp_path / "merged", base=base)

    report, _ = stage.merge(job)

    found = {path.name: path.read_bytes() for path in job.output.iterdir()}
    assert found.keys() == expected | {"README.md", "merge_report.json", ".manifest"}
    assert stage.left_behind(job, report) == STRAYS
    assert "customers.csv, hf_token.txt, license_key.txt and 6 more" in stage.summary(
        job, report, False
    )
    assert not any(b"customers" in content for content in found.values())
    assert cases.difference(cases.load(job.output), cases.in_plain_peft(base, adapter)) < 1e-4
    assert len(AutoTokenizer.from_pretrained(job.output)) == 259


def test_code_and_modules_come_along_only_if_a_known_file_leads_to_them(tmp_path):
    modules = [{"type": "st.Own", "path": ""}, {"type": "a.b.Dense", "path": "2_Dense"}]
    wanted = {
        "config.json": json.dumps(
            {
                "auto_map": {"AutoModel": "someone/else--modeling.Model"},
                "vision_config": {"auto_map": {"AutoConfig": "vision.Config"}},
                "comment": "train.py",
            }
        ),
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["words.Words", null]}}',
        "modules.json": json.dumps([*modules, {"type": "a.b.Dense", "path": "../outside"}]),
        "modeling.py": "import train\nfrom . import a, b\nfrom .parts.c import C",
        "parts/c.py": "def late():\n    from ..d import D\nfrom ... import up",
        "words.py": 'VOCAB_FILES_NAMES = {"vocab_file": "own.tiktoken", "other": "../up.py"}',
        **dict.fromkeys(["a.py", "b.py", "d.py", "parts/__init__.py", "vision.py", "st.py"], ""),
        **dict.fromkeys(["own.tiktoken", "2_Dense/config.json", "2_Dense/model.safetensors"], ""),
        "additional_chat_templates/tools.jinja": "",
    }
    folder = tmp_path / "model"
    plant(folder, wanted)
    plant(folder, ["train.py", "parts/notes.py", "2_Dense/secrets.env", "3_Old/config.json"])
    plant(folder, ["additional_chat_templates/rows.csv", "../up.py", "../outside/config.json"])
    assert known.model_files(folder).keys() == wanted.keys() - {"config.json"}


def test_an_earlier_releases_merge_with_strays_is_done_and_can_be_cleaned(lora, tmp_path):
    adapter = shutil.copytree(lora, tmp_path / "adapter")
    plant(adapter, ["secrets.env"])
    job = cases.job(adapter, tmp_path / "merged")
    stage.merge(job)
    shutil.copy(adapter / "secrets.env", job.output)
    cases.as_of_an_earlier_release(job)

    report, skipped = stage.merge(job)
    assert skipped
    assert "copied secrets.env" in stage.warnings(job, report)[0]
    edited = shutil.copytree(job.output, tmp_path / "edited")
    (edited / "secrets.env").unlink()
    with pytest.raises(InputError, match="--replace"):
        stage.check(cases.job(adapter, edited))

    cases.merge(adapter, job.output, replace=True)
    assert not (job.output / "secrets.env").exists()
    assert not stage.warnings(job, read_complete(job.output))


@pytest.mark.ranks
def test_the_result_of_full_fine_tuning_gets_no_strays_either(base, tmp_path):
    plant(base, [*STRAYS, *EXTRAS])
    run = runs.new_run(tmp_path, base, adapter={"type": "none"}, train={"steps": 2})
    runs.train(run)
    assert {path.name for path in run.model.iterdir()} & {*STRAYS, *EXTRAS} == set(EXTRAS)
