"""The script that is checked and shown is the one that submitit would submit."""

import submitit

from launcher.compat.submitit import batch_script


def test_the_script_is_the_executors(tmp_path, monkeypatch):
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda cls: 1))
    folder, parameters = tmp_path / "a folder", {"nodes": 2, "setup": ["module load cuda"]}
    executor = submitit.SlurmExecutor(folder, python="exec python")
    executor.update_parameters(**parameters)
    expected = executor._make_submission_file_text(executor._submitit_command_str, "uid")
    assert batch_script("exec python", folder, parameters) == expected
