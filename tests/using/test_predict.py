"""`predict` and `chat`, against plain PEFT and sentence-transformers."""

import ast
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from launcher.api.workflows import finished
from launcher.data.cells import BadRow
from launcher.data.formats import Record
from launcher.errors import InputError
from launcher.inference.chat import Chat
from launcher.inference.loading import LoadedModel
from launcher.inference.predictor import Decoding, predictor_for
from launcher.inference.trained import Trained, base_of
from launcher.prediction import preparing
from launcher.prediction.folder import PredictionFolder, Results
from launcher.runs.folder import RunFolder
from tests import ranks, tiny
from tests.driver import Run
from tests.testbed import wait_until
from tests.using.conftest import SYSTEM, in_plain_peft

pytestmark = pytest.mark.ranks

ASK, SAID = "Add 1 and 2", "It is 3."
USER, ASSISTANT = {"role": "user", "content": ASK}, {"role": "assistant", "content": SAID}
ONE_TURN = f"<s><|turn|>system\n{SYSTEM}<|done|><|turn|>user\n{ASK}<|done|><|turn|>assistant\n"
TWO_TURNS = f"{ONE_TURN}{SAID}<|done|><|turn|>user\n{ASK}<|done|><|turn|>assistant\n"
SHAPES = [
    ({"prompt": ASK}, ONE_TURN),
    ({"Question": ASK, "Answer": SAID, "id": 4, "label": False}, ONE_TURN),
    ({"instruction": ASK, "input": "", "output": None}, ONE_TURN),
    ({"instruction": "Add", "input": "1"}, ONE_TURN.replace(ASK, "Add\n\n1")),
    ({"prompt": ASK, "system": "Be brief."}, ONE_TURN.replace(SYSTEM, "Be brief.")),
    ({"prompt": [USER]}, ONE_TURN),
    ({"prompt": ONE_TURN.removeprefix("<s>")}, ONE_TURN),
    ({"messages": [USER]}, ONE_TURN),
    ({"messages": [USER, ASSISTANT], "text": "all of it"}, ONE_TURN),
    ({"messages": json.dumps([USER, ASSISTANT, USER])}, TWO_TURNS),
    ({"conversations": [{"from": "human", "value": ASK}, {"from": "gpt", "value": ""}]}, ONE_TURN),
    ({"prompt": ASK, "history": [[ASK, SAID]]}, TWO_TURNS),
    ({"prompt": ASK, "chosen": SAID, "rejected": "No."}, ONE_TURN),
    ({"chosen": [USER, ASSISTANT], "rejected": [USER, ASSISTANT | {"content": "4"}]}, ONE_TURN),
    ({"text": "Once upon"}, "<s>Once upon"),
]


def trained_of(run, *overrides):
    folder = RunFolder(run.path)
    return Trained.of(folder, finished.config_of(folder, overrides))


def predictions(path):
    return [json.loads(line)["prediction"] for line in path.read_text().splitlines()]


def test_a_row_of_any_shape_gets_the_prompt_of_training(tuned):
    from transformers import AutoTokenizer

    predictor, tokenizer = (
        predictor_for(trained_of(tuned), Decoding()),
        AutoTokenizer.from_pretrained(tuned.path / "adapter"),
    )
    for row, prompt in SHAPES:
        [part] = predictor.encode(row, {}).parts
        assert part.ids.tolist() == tokenizer.encode(prompt, add_special_tokens=False), row
    for row in (
        {"what": ASK},
        {"messages": [ASSISTANT]},
        {"prompt": "a" * 3000},
        {"prompt": None, "text": "a"},
    ):
        with pytest.raises(BadRow):
            predictor.encode(row, {})


def test_two_ranks_that_are_killed_once_write_the_file_of_one_process(tuned, base, tmp_path):
    rows = [{"id": n, "prompt": row["prompt"]} for n, row in enumerate(tiny.rows(80, seed=5))]
    file, output = tiny.write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "two.jsonl"
    command = ["predict", tuned.path, file, "--max-new-tokens=12", "--batch-size=2", "--json"]
    alone = tuned.launch(*command, "--output", tmp_path / "one.jsonl")
    command += ["--output", output, "engine.ranks_per_node=2"]
    killed, results = tuned.launch(*command), Results(PredictionFolder.beside(output))
    while not results.refreshed().places:
        assert killed.poll() is None, killed.communicate()
        time.sleep(0.01)
    killed.kill()
    killed.communicate()
    assert not output.exists()
    assert 0 < len(results.refreshed().places) < len(rows)
    with next(iter(results.places.values()))[0].open("a") as torn:
        torn.write('[79, false, "It is')
    assert "is half done" in tuned.cli(*command, "--seed=1", code=2)
    resumed = tuned.launch(*command)
    assert "Resuming" in resumed.communicate()[1]
    tuned.finish(alone)

    assert output.read_bytes() == (tmp_path / "one.jsonl").read_bytes()
    written = [json.loads(line) for line in output.read_text().splitlines()]
    assert [{"id": one["id"], "prompt": one["prompt"]} for one in written] == rows
    prompts = [row["prompt"] for row in rows[:12]]
    assert predictions(output)[:12] == in_plain_peft(base, tuned.path / "adapter", prompts, 12)
    assert json.loads(tuned.cli(*command))["skipped"]
    assert not list(results.folder.path.glob("*.*sonl"))
    output.write_text("Mine.")
    assert "--replace" in tuned.cli(*command, code=2)


def test_a_row_gets_the_columns_of_the_source_that_it_is_like(tuned):
    sources = "[train.jsonl, {path: b.jsonl, columns: {prompt: text, completion: label}}]"
    config = trained_of(tuned, f"data.train={sources}").config
    predictor = predictor_for(trained_of(tuned), Decoding())
    rows = [{"prompt": ASK}, {"text": ASK, "label": SAID}, {"text": ASK}]
    encoded = [preparing._encoded(predictor, None, Record(1, row, 0, 0), config) for row in rows]
    assert [row.columns for row in encoded] == [["prompt"], ["text"], ["text"]]
    assert len({row.parts[0].ids.tobytes() for row in encoded}) == 1


@pytest.mark.gpu
def test_a_gpu_predicts_what_a_cpu_does(tuned):
    on_cpu, on_gpu = ranks.on_gpu(answers_on_both, tuned.path)
    assert on_cpu == on_gpu


def answers_on_both(path):
    trained, found = trained_of(RunFolder(path), "model.dtype=float32"), []
    predictor = predictor_for(trained, Decoding(max_new_tokens=12))
    parts = [predictor.encode(row, {}).parts[0] for row in tiny.rows(4)]
    for device in ("cpu", "cuda"):
        loaded = LoadedModel.of(trained, [], torch.device(device))
        loaded.merge_where_exact()
        found.append(predictor.start(loaded, parts).results([0, 1, 2, 3]))
    return found


def test_bad_rows_are_named_before_any_work(tuned, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text('{"prompt": "a"}\n{"prompt": \n{"prompt": "b", "prediction": 1}\n')
    said = tuned.cli("predict", tuned.path, file, "--output", tmp_path / "out.jsonl", code=2)
    assert f"{file}:2: " in said
    assert f'{file}:3: the rows have a column "prediction"' in said
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == [file.name]


def test_a_conversation_is_streamed_and_remembered_beside_the_base(tuned, base):
    run, trained = RunFolder(tuned.path), trained_of(tuned)
    chat = Chat(trained, Decoding(max_new_tokens=12), None, base_of(run, run.config()))
    messages = []
    for text in (ASK, "Add 5 and 6 and 7"):
        messages.append({"role": "user", "content": text})
        asked, pieces, of_base = chat.ask(text), [], []
        chat.base_answer(asked, of_base.append)
        chat.answer(text, asked, pieces.append)
        given = base, run.adapter, [messages], 12
        assert ["".join(pieces)] == in_plain_peft(*given)
        [untrained] = in_plain_peft(*given, untrained=True)
        readable = untrained.partition("\ufffd")[0]  # A random base writes broken characters.
        assert "".join(of_base).startswith(readable)
        assert not "".join(pieces).startswith(readable)
        assert len([piece for piece in pieces if piece]) > 3
        messages.append({"role": "assistant", "content": "".join(pieces)})
    chat.clear()
    assert chat.ask(ASK).text == ONE_TURN


def test_chat_prints_nothing_but_the_answer_to_a_pipe(tuned, base):
    command = [sys.executable, "-m", "launcher", "chat", tuned.path / "checkpoints" / "step-30"]
    said = subprocess.check_output(command, input=f"\ufeff{ASK}\r\n".encode())
    assert [said.decode().removesuffix("\n")] == in_plain_peft(
        base, tuned.path / "adapter", [ASK], 512
    )


@pytest.mark.slow
def test_chat_on_a_terminal(tuned, base):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "launcher", "chat", tuned.path]
    process, seen = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs), b""

    def shown(text):
        nonlocal seen
        while text.encode() not in seen:
            seen += os.read(ours, 1024)
        seen = seen.partition(text.encode())[2]

    [answer] = in_plain_peft(base, tuned.path / "adapter", [ASK], 512)
    for typed, expected in [("", "> "), (f"{ASK}\n", answer), ("/clear\n", "> ")]:
        os.write(ours, typed.encode())
        shown(expected)
    process.send_signal(signal.SIGINT)
    shown("> ")
    os.write(ours, b"\x04")
    wait_until(lambda: process.poll() == 0, "the chat's end", 30)


def test_a_merge_stands_in_for_an_adapter_that_is_gone(tuned, base, tmp_path):
    copy = RunFolder(shutil.copytree(tuned.path, tmp_path / "run", ignore=lambda *_: ["adapter"]))
    chat, pieces = Chat(trained_of(copy), Decoding(max_new_tokens=12), None, None), []
    chat.answer(ASK, chat.ask(ASK), pieces.append)
    assert ["".join(pieces)] == in_plain_peft(base, tuned.path / "adapter", [ASK], 12)
    with pytest.raises(InputError, match="as it was trained"):
        finished.require_prompts_as_trained(
            copy, finished.config_of(copy, ["data.system_prompt=No"])
        )


QUERY, PASSAGES = "What do herons eat?", ["Mostly fish.", "It rains.", "Wren has CPUs."]


def searching(tmp_path, model, **task):
    run = Run(tmp_path, model, steps=2, task=task | {"group_size": 2}, merge=True)
    for name, seed in (("train", 0), ("eval", 1)):
        rows = tiny.rows(8, seed)
        triplets = [{"query": r["prompt"], "pos": r["completion"], "neg": "No."} for r in rows]
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", triplets)
    run.submit()
    trained = trained_of(run)
    predictor = predictor_for(trained, Decoding())

    @torch.no_grad()
    def predict(row):
        layout, parts, _ = predictor.encode(row, {})
        loaded = LoadedModel.of(trained, [], torch.device("cpu"))
        results = predictor.start(loaded, parts).results(list(range(len(parts))))
        return layout, torch.tensor([one.value for one in results])

    return run, predict


def run_snippet(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    capsys.readouterr()
    exec((folder / "README.md").read_text().split("```python\n")[1].split("```")[0], {})
    return capsys.readouterr().out


def test_embeddings_are_those_of_sentence_transformers(tmp_path, monkeypatch, capsys):
    from sentence_transformers import SentenceTransformer

    task = {"type": "embedding", "query_instruction": "Find: "}
    run, predict = searching(tmp_path, tiny.encoder(tmp_path / "bert"), **task)
    model = SentenceTransformer(str(run.path / "merged"))
    query = model.encode_query([QUERY], convert_to_tensor=True)
    passages = model.encode_document(PASSAGES, convert_to_tensor=True)
    for row, layout, expected in [
        ({"query": QUERY}, 0, query),
        ({"text": PASSAGES[0]}, 0, passages[:1]),
        (
            {"anchor": QUERY, "pos": PASSAGES[0], "neg": PASSAGES[1:]},
            {"anchor": 0, "pos": 1, "neg": [2, 3]},
            torch.cat([query, passages]),
        ),
    ]:
        assert predict(row)[0] == layout
        torch.testing.assert_close(predict(row)[1], expected)
    said = [run_snippet(run.path / name, monkeypatch, capsys) for name in ("adapter", "merged")]
    assert said[0] == said[1] != ""


@pytest.mark.parametrize("kind", ["classifier", pytest.param("language", marks=pytest.mark.slow)])
def test_scores_are_those_of_the_cards_snippet(kind, llama, tmp_path, monkeypatch, capsys):
    model = llama if kind == "language" else tiny.encoder(tmp_path / "bert")
    run, predict = searching(tmp_path, model, type="reranker", query_instruction="Find: ")
    layout, scores = predict({"query": QUERY, "passages": PASSAGES})
    assert layout == [0, 1, 2]
    for name in ("adapter", "merged"):
        said = run_snippet(run.path / name, monkeypatch, capsys)
        if said.startswith("[{"):  # CrossEncoder's ranking
            ranking = ast.literal_eval(re.sub(r"np\.\w+", "", said))
            said = str([one["score"] for one in sorted(ranking, key=lambda one: one["corpus_id"])])
        assert ast.literal_eval(said) == pytest.approx(scores[:2].tolist(), abs=1e-5)
    assert len(set(scores.tolist())) == 3
