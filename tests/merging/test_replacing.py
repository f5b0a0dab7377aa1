"""A merge deletes only what a merge wrote, and is done only if it is whole and up to date."""

import os
import re
import shutil
import time

import pytest

from launcher import manifest, swapping
from launcher.errors import InputError
from launcher.merging import companions, stage
from tests import damage
from tests.merging import cases

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def _merged(lora, tmp_path_factory):
    cases.merge(lora, output := tmp_path_factory.mktemp("done") / "merged")
    return output


@pytest.fixture
def output(_merged, tmp_path):
    return shutil.copytree(_merged, tmp_path / "merged")


def add(name):
    def plant(output):
        (output / name).parent.mkdir(exist_ok=True)
        with (output / name).open("a") as file:
            file.write("\n")
        return name

    return plant


def link(output):
    (output / WEIGHTS).symlink_to((output / WEIGHTS).rename(output.parent / "moved"))
    return WEIGHTS


def edit_later(output):
    """To the same size."""
    config = output / "config.json"
    config.write_text(config.read_text().replace('"silu"', '"gelu"'))
    os.utime(config, (time.time() + 60,) * 2)
    return config.name


@pytest.mark.parametrize("listed", [True, False], ids=["manifest", "none"])
@pytest.mark.parametrize(
    "plant", [add("model.gguf"), add("onnx/.notes"), add("README.md"), edit_later, link]
)
def test_what_is_in_the_way_is_named_before_any_work(lora, output, plant, listed):
    if not listed:
        (output / manifest.NAME).unlink()
    name = plant(output)
    with pytest.raises(InputError, match=re.escape(name)) as refusal:
        stage.check(cases.job(lora, output, dtype="float16", replace=True))
    assert "--replace" not in str(refusal.value)


def test_another_kind_of_output_is_not_replaced(lora, tmp_path):
    other = shutil.copytree(lora, tmp_path / "other")
    manifest.write(other, "adapter")
    with pytest.raises(InputError, match="which no merge wrote"):
        cases.merge(lora, other, replace=True)


def test_a_file_that_arrives_during_the_merge_survives(lora, output, monkeypatch):
    job, gguf = cases.job(lora, output, dtype="float16", replace=True), output / "model.gguf"

    def arrives_before(module, name):
        work = getattr(module, name)
        patch.setattr(module, name, lambda *given: gguf.write_text("mine") and work(*given))

    earlier = damage.contents(output)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"model\.gguf"):
        arrives_before(companions, "write")
        stage.merge(job)
    assert damage.contents(output) == earlier | {gguf.name: b"mine"}

    gguf.unlink()
    with monkeypatch.context() as patch:
        arrives_before(swapping, "_exchange")
        assert stage.merge(job)[0].dtype == "float16"
    assert gguf.read_text() == "mine"


def test_lost_and_damaged_files_are_restored_beside_the_users_own(lora, output):
    for name in ("model.gguf", "README.md"):
        add(name)(output)
    whole = damage.contents(output)
    assert stage.merge(cases.job(lora, output, replace=True))[1]

    for name in ("config.json", "tokenizer.json"):
        (output / name).unlink()
    assert not stage.merge(cases.job(lora, output))[1]
    assert damage.contents(output) == whole

    damage.zero_inside(output / WEIGHTS)
    with pytest.raises(InputError, match=rf"{WEIGHTS} no longer holds.*--replace"):
        cases.merge(lora, output)
    assert not stage.merge(cases.job(lora, output, replace=True))[1]
    assert damage.contents(output) == whole


def test_a_file_restored_to_a_merge_without_a_manifest_does_not_look_edited(lora, output):
    for name in (manifest.NAME, "config.json"):
        (output / name).unlink()
    for path in output.iterdir():
        os.utime(path, (0, 0))
    assert [stage.merge(cases.job(lora, output))[1] for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    "name", ["additional_chat_templates/tool_use.jinja", "merges.txt", "generation_config.json"]
)
def test_any_file_that_is_copied_or_read_makes_a_merge_out_of_date(lora, output, name, tmp_path):
    adapter = shutil.copytree(lora, tmp_path / "adapter")
    (adapter / "train.log").write_text("left behind")
    assert stage.check(cases.job(adapter, output))
    (adapter / name).parent.mkdir(exist_ok=True)
    (adapter / name).write_text("{}")
    first = cases.job(adapter, output).fingerprint
    with pytest.raises(InputError, match="other inputs"):
        stage.check(cases.job(adapter, output))
    (adapter / name).write_text("{ }")
    assert cases.job(adapter, output).fingerprint != first


def test_a_folder_under_the_name_of_a_leftover_is_not_taken_for_one(lora, output):
    mine = output.with_name(".merged.earlier") / "thesis.txt"
    mine.parent.mkdir()
    mine.write_text("mine")
    assert stage.merge(cases.job(lora, output))[1]
    with pytest.raises(InputError, match=r"\.merged\.earlier is in the way"):
        cases.merge(lora, output, dtype="float16", replace=True)
    assert mine.exists()
