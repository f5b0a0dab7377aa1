"""Who the clients are, and what `check` says of them."""

import json
from collections import Counter

import numpy as np
import pytest
import yaml

from launcher.checks.plan import check
from launcher.config.loading import load
from launcher.data import client_files, sources
from launcher.errors import InputError
from launcher.federated.clients import Client, local_rounds
from launcher.runs import identity
from tests import tiny
from tests.federated.runs import CLIENTS, config_of, write_clients


def checked(folder, base, *overrides, clients=CLIENTS, files=None):
    write_clients(folder / "clients", clients)
    for name, text in (files or {}).items():
        (folder / "clients" / name).write_text(text)
    settings = {
        "output": "run",
        "model": {"name": str(base)},
        "data": {"train": "clients", "cache": "cache"},
        "train": {"batch_size": 4},
        "federated": {"rounds": 2},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(settings))
    return check(load(folder / "run.yaml", overrides).config)


def test_only_local_files_are_clients_and_global_test_is_held_out(tmp_path, llama):
    pooled = json.dumps(tiny.rows(20))
    report = checked(tmp_path, llama, files={"global_training.json": pooled, "info.json": "{}"})
    assert (report.data.examples, report.data.eval_examples, report.steps) == (18, 5, 12)
    notes = "\n".join(report.data.notes)
    assert "Rounds: 2, each of 3 of the 3 clients" in notes
    assert "3 to 9 examples" in notes
    assert "leaves out global_test.json, global_training.json, info.json" in notes
    by_glob = checked(tmp_path, llama, f"data.train={tmp_path}/clients/*l_t*", "train.steps=5")
    assert (by_glob.data.examples, by_glob.data.eval_examples, by_glob.steps) == (18, 0, 30)


def test_without_the_section_the_clients_rows_are_trained_once(tmp_path, llama):
    pooled = {"global_training.json": json.dumps([r for rows in CLIENTS.values() for r in rows])}
    data = checked(tmp_path, llama, "federated=null", "train.keep_best=true", files=pooled).data
    assert (data.examples, data.eval_examples) == (18, 5)


def test_an_evaluation_without_held_out_rows_is_refused_before_training(tmp_path, llama):
    with pytest.raises(InputError, match="evaluate: the run has no held-out rows"):
        checked(tmp_path, llama, f"data.train={tmp_path}/clients/*l_t*", "evaluate=true")
    assert checked(tmp_path, llama, "evaluate=true").data.eval_examples == 5


@pytest.mark.parametrize(
    "paths, names",
    [
        ("local_training_0.json Local_Training_12.JSON.gz", "0 12"),
        ("north.v2.jsonl south.csv", "north.v2 south"),
        ("north/train.json south/train.json", "north-train south-train"),
        ("a.json a.csv", "a.json a.csv"),
        ("...json b.json", "_. b"),
    ],
)
def test_clients_are_named_for_their_files(tmp_path, paths, names):
    assert client_files.names([tmp_path / path for path in paths.split()]) == names.split()


def test_no_client_is_left_out_for_a_name_that_sounds_held_out(tmp_path, llama):
    towns = tmp_path / "towns"
    towns.mkdir()
    for number, name in enumerate(["oslo", "bergen", "val-de-marne", "dev-team", "test-lab"]):
        tiny.write_jsonl(towns / f"{name}.jsonl", tiny.rows(3, number))
    report = checked(tmp_path, llama, f"data.train={towns}")
    assert "each of 5 of the 5 clients" in report.data.notes[0]
    assert (report.data.examples, report.plan.data.left_out) == (15, [])


def test_folder_of_several_partitions_is_refused(tmp_path, llama):
    for count in ("10", "20"):
        write_clients(tmp_path / "all" / count)
    with pytest.raises(InputError, match=r"several partitions\. Name one: .*/10, .*/20"):
        sources.locate(config_of(tmp_path, llama, data={"train": str(tmp_path / "all")}))


LONG = [{"prompt": "x" * 2000, "completion": "y"}]


@pytest.mark.parametrize(
    "overrides, files, message",
    [
        ("", {"local_training_1.json": "[]"}, r"local_training_1.json: has no rows"),
        ("", {"local_training_1.json": ""}, r"local_training_1.json: has no rows"),
        ("", {"local_training_2.json": '[\n{"prompt": "a"'}, r"local_training_2.json:2: not valid"),
        (
            "data.max_length=99",
            {"local_training_7.json": json.dumps(LONG)},
            r"client 7 .* has no row left",
        ),
        ("federated.local_eval_size=3", {}, r"holds out all 3 rows of client 1"),
        ("federated.local_eval_size=1.5", {}, r"share between 0 and 1"),
        ("federated.client_fraction=10", {}, r"client_fraction: .*1"),
        ("federated.aggregation=fedvag", {}, r"fedavg"),
        ("federated.aggregation=svd adapter.type=hra", {}, r"svd needs LoRA's two factors"),
        ("federated.client_ranks.1=2", {}, r"needs aggregation: svd"),
        ("federated.aggregation=svd federated.client_ranks.9=2", {}, r'no client "9"'),
        ("federated.aggregation=svd federated.client_ranks.1=32", {}, r"above the global 16"),
        ("train.epochs=2", {}, r"Use federated.local_epochs"),
        ("train.steps=2 federated.local_epochs=1", {}, r"Keep one"),
        ("train.keep_best=true", {}, r"result is its last round"),
    ],
)
def test_mistake_is_named_before_the_queue(tmp_path, llama, overrides, files, message):
    with pytest.raises(InputError, match=message):
        checked(tmp_path, llama, *overrides.split(), files=files)


def test_empty_client_is_named_also_among_many_large_ones(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(sources, "LARGE", 100)
    clients = {str(number): tiny.rows(3, number) for number in range(40)}
    assert checked(tmp_path, llama, clients=clients).steps >= 80
    with pytest.raises(InputError, match=r"local_training_17\.json: has no rows"):
        checked(tmp_path, llama, clients=clients | {"17": []})


def test_rounds_that_average_nothing_are_pointed_out(tmp_path, llama):
    clients = {str(number): tiny.rows(3, number % 9 + 2) for number in range(10)}
    report = checked(tmp_path, llama, "federated.client_fraction=0.1", clients=clients)
    said = "\n".join(report.warnings)
    assert "0.1 of 10 clients is one client in a round, so nothing is averaged" in said
    assert "the files of clients 0 and 9 are the same" in said


def test_round_takes_a_seeded_share_without_replacement(tmp_path, llama):
    everyone = [Client(str(number), np.arange(3), np.arange(0)) for number in range(100)]

    def drawn(number, seed=0, fraction=0.29):
        federated = {"client_fraction": fraction}
        config = config_of(tmp_path, llama, train={"seed": seed}, federated=federated)
        return [
            local_round.client.name for local_round in local_rounds(config, everyone, number, 0)
        ]

    assert len(set(drawn(1))) == 29
    assert len(drawn(1, fraction=0.001)) == 1
    assert drawn(2) != drawn(1) == drawn(1) != drawn(1, seed=1)
    assert len(Counter(name for number in range(1, 30) for name in drawn(number))) == 100


def test_run_cannot_be_resumed_with_other_federated_settings(tmp_path, llama):
    before, after = (config_of(tmp_path, llama, federated={"proximal_mu": mu}) for mu in (0, 1))
    assert identity.changed_settings(before, after) == [
        "federated.proximal_mu: was 0.0 and is now 1.0."
    ]
    assert identity.changed_settings(before, config_of(tmp_path, llama, federated=None))
