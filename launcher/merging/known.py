"""Which of a folder's files are part of a model, besides its weights and its two configs.

People keep data and keys beside their models, and a result is made to be handed on. So a file is
known only by its exact name, or because a known file names it.
"""

import ast
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from launcher import manifest

VOCABULARIES = {
    *("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "spm.model", "spm_char.model"),
    *("sentencepiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("bpe.codes", "dict.txt", "prophetnet.tokenizer", "entity_vocab.json", "target_vocab.json"),
    *("vocab-src.json", "vocab-tgt.json", "emoji.json", "normalizer.json", "byte_maps.json"),
    *("word_shape.json", "word_pronunciation.json"),
}
_VERSIONED = re.compile(r"tokenizer\.model\.v\d+(m\d+)?|tokenizer(\.\d+)+\.json")
_TOKENIZER = {
    *VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
}
_PROCESSORS = {
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "spk_dict.pt"),
}
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TASKS = {
    *("modules.json", "config_sentence_transformers.json", "router_config.json"),
    *(f"sentence_{family}_config.json" for family in _FAMILIES),
    *("reranker_config.json", "classifier_config.json"),
}
_OF_A_MODULE = {
    *_TOKENIZER,
    *_PROCESSORS,
    *_TASKS,
    *("config.json", "model.safetensors", "pytorch_model.bin"),
    *("cnn_config.json", "lstm_config.json", "wordembedding_config.json", "idf.json"),
    *("whitespacetokenizer_config.json", "phrasetokenizer_config.json"),
}
_LEGAL = re.compile(
    r"((MODEL[-_])?LICEN[CS]E([-_](MODEL|CODE|APACHE|MIT))?|COPYING|(THIRD[-_]PARTY[-_])?NOTICES?"
    r"|((ACCEPTABLE|PROHIBITED)_)?USE_POLICY)(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)


def model_files(folder: Path) -> dict[str, Path]:
    """By their paths within the folder."""
    names = [path.name for path in folder.iterdir()]
    paths = [folder / n for n in names if n in _TOKENIZER | _TASKS or _VERSIONED.fullmatch(n)]
    paths += folder.glob("additional_chat_templates/*.jinja")
    listed = _json(folder / "modules.json")
    modules = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    for place in (Path(str(module.get("path", ""))) for module in modules):
        if place.parts and manifest.are_inside([str(place)]):
            paths += (path for path in (folder / place).rglob("*") if path.name in _OF_A_MODULE)
    paths += _code(folder, [module.get("type") for module in modules])
    return _by_name(folder, paths) | untrained_files(folder)


def untrained_files(folder: Path) -> dict[str, Path]:
    """Those that training does not write anew: processors, code and licences."""
    paths = [p for p in folder.iterdir() if p.name in _PROCESSORS or _LEGAL.fullmatch(p.name)]
    settings = [_json(folder / n) for n in ("config.json", "tokenizer_config.json", *_PROCESSORS)]
    return _by_name(folder, [*paths, *_code(folder, _classes(settings))])


def _by_name(folder: Path, paths: Iterable[Path]) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in sorted(paths) if path.is_file()}


def _json(path: Path) -> Any:
    """Whoever uses a broken file reports it."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_text(encoding="utf-8-sig"))
    return None


def _classes(settings: Any, named: bool = False) -> Iterator[str]:
    """What any `auto_map` or pipeline among these settings names, such as `modeling.Model`."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            yield from _classes(value, named or key in ("auto_map", "impl"))
    elif isinstance(settings, list):
        for value in settings:
            yield from _classes(value, named)
    elif named and isinstance(settings, str):
        yield settings


def _code(folder: Path, classes: Iterable[Any]) -> set[Path]:
    """The files that define these classes, with all that they import or use as a vocabulary."""
    # `owner/repository--` may stand in front of the module.
    matches = (re.fullmatch(r"(?:.*--)?([\w-]+)\.\w+", str(name)) for name in classes)
    waiting = [f"{match[1]}.py" for match in matches if match]
    found: set[Path] = set()
    while waiting:
        path = folder / (name := waiting.pop())
        if manifest.are_inside([name]) and path not in found and path.is_file():
            found.add(path)
            if path.suffix == ".py":
                waiting += _needs(path, PurePosixPath(name))
    return found


def _needs(path: Path, name: PurePosixPath) -> Iterator[str]:
    """The files that a module may need. It is read, and never run."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return
    yield from (str(package / "__init__.py") for package in name.parents[:-1])
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(name.parents):
            module = name.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for place in (module, *(module / alias.name for alias in node.names)):
                yield from (f"{place}.py", f"{place}/__init__.py")
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target).lower() == "vocab_files_names":
                yield from (str(v.value) for v in node.value.values if isinstance(v, ast.Constant))
