import json

import pytest

from launcher import manifest
from launcher.data import prepare
from launcher.data.cache import Prepared
from launcher.errors import InputError
from tests import damage, tiny


@pytest.fixture
def pinned(bench):
    bench.use(tiny.tokenizer())
    return bench.pin(bench.file(tiny.rows(40)), eval_size=0.3)


def written(cache):
    return {name: data for name, data in damage.contents(cache).items() if name != manifest.NAME}


def as_format_1(cache):
    about = json.loads((cache / "cache.json").read_text())
    (cache / "cache.json").write_text(json.dumps(about | {"format": 1}))
    (cache / manifest.NAME).unlink()


@pytest.mark.parametrize("harm", damage.KINDS)
def test_whichever_file_is_damaged_the_cache_is_rebuilt_around_the_users_own(pinned, harm):
    cache = prepare.prepare(*pinned).folder
    names = list(damage.contents(cache))
    assert {"ids.bin", "tokenizer/chat_template.jinja", manifest.NAME} < set(names)
    (cache / "notes.txt").write_text("mine")
    whole = written(cache)
    for name in names:
        harm(cache / name)
        assert prepare.summarize(*pinned).examples
        assert written(cache) == whole, name
        assert Prepared.exists(cache)
    assert not list(cache.parent.glob(".*"))


def test_nothing_is_written_behind_a_link_in_a_damaged_entry(pinned, tmp_path):
    cache = prepare.prepare(*pinned).folder
    mine = (cache / "tokenizer").rename(tmp_path / "mine")
    (mine / "chat_template.jinja").write_text("my own")
    (cache / "tokenizer").symlink_to(mine)
    with pytest.raises(InputError, match="tokenizer is in the way"):
        prepare.prepare(*pinned)
    assert (mine / "chat_template.jinja").read_text() == "my own"


@pytest.mark.parametrize("harm", damage.KINDS)
def test_an_entry_without_a_manifest_is_used_only_if_its_files_agree(pinned, harm):
    cache = prepare.prepare(*pinned).folder
    as_format_1(cache)
    whole = written(cache)
    for name in ("ids.bin", "trained.bin", "rows.npy", "train.npy", "tokenizer/tokenizer.json"):
        harm(cache / name)
        assert not Prepared.exists(cache), name
        (cache / name).write_bytes(whole[name])
    assert Prepared(cache).format == 1
