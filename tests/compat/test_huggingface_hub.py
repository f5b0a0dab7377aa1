"""huggingface_hub still lays its cache out as launcher/compat/huggingface_hub.py does."""

import pytest
from huggingface_hub import constants, try_to_load_from_cache

from launcher.compat.huggingface_hub import ref_file, repository_folder, snapshot_folder


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_the_library_finds_what_we_put_into_its_cache(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    folder, commit = repository_folder(kind, "owner/name"), "a" * 40
    file = snapshot_folder(folder, commit) / "config.json"
    for path in (file, ref_file(folder, "branch")):
        path.parent.mkdir(parents=True)
        path.write_text(commit)
    found = try_to_load_from_cache("owner/name", file.name, revision="branch", repo_type=kind)
    assert found == str(file)
