"""`datasets` still finds files as launcher/compat/datasets.py expects."""

import pytest

from launcher.compat.datasets import matching_files, patterns_by_split, reader_of, subsets


def test_splits_are_found_by_the_names_of_files(tmp_path):
    with pytest.raises(FileNotFoundError):
        patterns_by_split(str(tmp_path), None)
    for name in ("train.jsonl", "test.jsonl"):
        (tmp_path / name).touch()
    assert set(map(str, patterns_by_split(str(tmp_path), None))) == {"train", "test"}
    assert matching_files("tr*", str(tmp_path)) == [str(tmp_path / "train.jsonl")]
    with pytest.raises(FileNotFoundError):
        matching_files("none*", str(tmp_path))


def test_a_card_declares_subsets_and_their_splits(tmp_path):
    files = [{"split": "dev", "path": "b/*"}]
    configs = [
        {"config_name": "a", "data_dir": "a"},
        {"config_name": "b", "data_files": files, "default": True},
    ]
    options, default = subsets({"configs": configs})
    assert (options["a"], default) == ({"data_dir": "a"}, "b")
    assert patterns_by_split(str(tmp_path), options["b"]["data_files"]) == {"dev": ["b/*"]}
    assert subsets({}) == ({}, None)


def test_the_commonest_format_chooses_the_reader():
    assert reader_of(["a.jsonl", "b.jsonl", "c.csv"]) == "json"
