import json
import shutil
import stat

from tests.safety.commands import launch


def readable(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    return [path.name for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]


def test_tokens_and_clients_are_as_private_as_their_source(project, command):
    assert command("check", "run.yaml")[0] == 0
    assert "summary.json" in readable(project / "cache")
    (project / "train.jsonl").chmod(0o600)
    assert command("check", "run.yaml")[0] == 0
    assert readable(project / "cache") == []
    arguments = ["train.jsonl", "clients", "--clients", "2", "--by", "even"]
    assert command("partition", *arguments)[0] == 0
    assert len(list((project / "clients").glob("*.json"))) > 2
    assert readable(project / "clients") == []


def test_evaluate_runs_a_models_code_only_if_it_is_asked_to(project, llama):
    base, witness = shutil.copytree(llama, project / "base"), project / "witness"
    (base / "own.py").write_text(
        f"open({str(witness)!r}, 'w').close()\n"
        "from transformers import LlamaForCausalLM\n"
        "class Own(LlamaForCausalLM):\n    pass\n"
    )
    settings = json.loads((base / "config.json").read_text())
    settings["auto_map"] = {"AutoModelForCausalLM": "own.Own"}
    (base / "config.json").write_text(json.dumps(settings))
    trust = "model.trust_remote_code=true"
    done = launch(project, f"submit run.yaml model.name=base data.eval_size=3 {trust}")
    assert done.code == 0, str(done)
    witness.unlink()
    refused = launch(project, "evaluate run")
    assert refused.code == 2 and trust in refused.err and not witness.exists()
    assert launch(project, f"evaluate run evaluate.generate=1 {trust}").code == 0
    assert witness.exists()
