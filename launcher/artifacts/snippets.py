"""The lines of a card that load a folder's model and use it. Its files tell what it is."""

from pathlib import Path
from typing import Any, NamedTuple

from launcher.artifacts import kinds, sentence
from launcher.artifacts.card import fenced
from launcher.artifacts.files import read_settings
from launcher.artifacts.heads import ClassifierHead
from launcher.artifacts.usage import RERANKER

HERE = 'path = "."  # this folder, or its name on the hub'

_CHAT = """messages = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
"""
_CONTINUE = 'inputs = tokenizer("Once upon a time", return_tensors="pt")\n'
_GENERATE = """settings = GenerationConfig.from_pretrained(path)
tokens = model.generate(**inputs, generation_config=settings, max_new_tokens=64)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
"""
_CLASSIFY = """classify = pipeline("text-classification", model=model, tokenizer=tokenizer)
print(classify("Herons eat fish.", truncation=True, top_k=None{options}))
"""
_REWARD = """messages = [{"role": "user", "content": "Hello!"}]
messages.append({"role": "assistant", "content": "Hi."})
print(model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item())
"""
_EMBED = """from sentence_transformers import SentenceTransformer

{here}
model = SentenceTransformer(path{options})
query = model.encode_query(["What do herons eat?"])
print(model.similarity(query, model.encode_document(["Mostly fish.", "It rains."])))
"""
_CROSS = """from sentence_transformers import CrossEncoder

{here}
model = CrossEncoder(path{options})
print(model.rank("What do herons eat?", ["Mostly fish.", "It rains."]))
"""
_PAIR = """

def cut(text, most):
    ids = tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.decode(ids[:most]) if most and len(ids) > most else text


@torch.no_grad()
def score(query, passages):
    query = cut({query_instruction!r} + query, {query_max_length})
    passages = [cut({passage_instruction!r} + text, {passage_max_length}) for text in passages]
    options = dict(truncation=True, max_length={max_length}, return_tensors="pt")
    return [model(**tokenizer(query, text, **options)).logits[0, 0].item() for text in passages]
"""
_ASK = """

def ids(text):
    return tokenizer.encode(text, add_special_tokens=False)


@torch.no_grad()
def score(query, passages):
    bos = [tokenizer.bos_token_id] * (tokenizer.bos_token_id not in (None, tokenizer.pad_token_id))
    newline, question = ids("\\n"), ids({question!r})
    room = {max_length} - len(bos + 2 * newline + question) - 1
    offered = [ids("B: " + {passage_instruction!r} + text) for text in passages]
    asked = ids("A: " + {query_instruction!r} + query)[:{query_max_length}]
    asked = asked[: max(room * 3 // 4, room - max(map(len, offered)))]
    kept = [own[:{passage_max_length}][: room - len(asked)] for own in offered]
    pairs = [bos + asked + newline + own + newline + question for own in kept]
    return [model(torch.tensor([one])).logits[0, -1, ids("Yes")[0]].item() for one in pairs]
"""
_SCORE = '\n\nprint(score("What do herons eat?", ["Mostly fish.", "It rains."]))\n'
_BEYOND_CROSS_ENCODER = (
    "question",
    "passage_instruction",
    "query_max_length",
    "passage_max_length",
)


class Usage(NamedTuple):
    metadata: dict[str, Any]
    sections: dict[str, str]


def usage(folder: Path, base: Path) -> Usage:
    """Nothing but the library for a kind of model that is not trained here."""
    settings = _settings(base, "config.json")
    adapter = _settings(folder, "adapter_config.json")
    library = {"library_name": "peft" if adapter else "transformers"}
    options = ", trust_remote_code=True" * ("auto_map" in settings)
    is_classifier = adapter.get("task_type") == "SEQ_CLS" or kinds.saved_as(
        _settings(folder, "config.json"), "ForSequenceClassification"
    )
    if reranker := _settings(folder, RERANKER):
        if reranker["question"]:
            code = _loading(_generating(settings), folder, options) + _ASK.format(**reranker)
        else:
            code = _loading(kinds.CLASSES["SEQ_CLS"], folder, options, ", num_labels=1")
            code += _PAIR.format(**reranker)
        code = f"import torch\n{code}{_SCORE}"
        has_files = _settings(folder, sentence.MODEL).get("model_type") == "CrossEncoder"
        if has_files and not (adapter or any(map(reranker.get, _BEYOND_CROSS_ENCODER))):
            library["library_name"] = "sentence-transformers"
            code = _CROSS.format(here=HERE, options=options)
        task = "text-ranking"
    elif is_classifier and (head := ClassifierHead.saved_in(folder)):
        own = ", ".join(f"{key}={value!r}" for key, value in head.settings.items())
        own = f",\n    ignore_mismatched_sizes=True, {own}"
        more = ", pipeline" * (not head.scores_answers)
        code = _loading(kinds.CLASSES["SEQ_CLS"], folder, options, own, more)
        raw = ', function_to_apply="none"' * (head.problem == "regression")
        code += _REWARD if head.scores_answers else _CLASSIFY.format(options=raw)
        task = "text-classification"
    elif (folder / sentence.MODULES).is_file():
        library["library_name"] = "peft" if adapter else "sentence-transformers"
        task, code = "sentence-similarity", _EMBED.format(here=HERE, options=options)
    elif (folder / "generation_config.json").is_file():
        has_template = "chat_template" in _settings(folder, "tokenizer_config.json")
        code = _loading(_generating(settings), folder, options, more=", GenerationConfig")
        task, code = "text-generation", code + (_CHAT if has_template else _CONTINUE) + _GENERATE
    else:
        return Usage(library, {})
    return Usage(library | {"pipeline_tag": task}, {"Use": fenced(code, "python")})


def _generating(settings: dict[str, Any]) -> str:
    """The Auto class may give a multimodal model's language model, whose names are others."""
    released = str((settings.get("architectures") or [""])[0])
    is_multimodal = "ForConditionalGeneration" in released and "auto_map" not in settings
    return released if is_multimodal and released.isidentifier() else kinds.CLASSES["CAUSAL_LM"]


def _loading(kind: str, folder: Path, options: str, head: str = "", more: str = "") -> str:
    imports = f"from transformers import {kind}, AutoTokenizer{more}\n\n{HERE}\n"
    tokenizer = f"tokenizer = AutoTokenizer.from_pretrained(path{options})\n"
    if not (adapter := _settings(folder, "adapter_config.json")):
        return f"{imports}{tokenizer}model = {kind}.from_pretrained(path{options})\n"
    grows = adapter.get("trainable_token_indices") or adapter.get("modules_to_save")
    resize = (
        "if len(tokenizer) > base.get_input_embeddings().num_embeddings:\n"
        "    base.resize_token_embeddings(len(tokenizer))\n"
    )
    return (
        f"from peft import PeftConfig, PeftModel\n{imports}{tokenizer}"
        "config = PeftConfig.from_pretrained(path)\n"
        f"base = {kind}.from_pretrained(\n"
        f"    config.base_model_name_or_path, revision=config.revision{head}{options}\n)\n"
        f"{resize * bool(grows)}model = PeftModel.from_pretrained(base, path)\n"
    )


def _settings(folder: Path, name: str) -> dict[str, Any]:
    return read_settings(folder, name) if (folder / name).is_file() else {}
