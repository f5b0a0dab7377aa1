"""Tells by a column's name and content whether leaving it out would change what a row teaches."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

from launcher.data.cells import is_blank, listed, number, truth

Kind = Literal["text", "chat", "preference", "retrieval", "turn"]
"""What the column stands beside."""

_CONTEXTS = ("input", "system", "history", "tools")
_SIDE = r"((input|output|user|prompt|query|question|source|pos|neg|chosen|rejected|decoded)_)?"
_JUDGED = r"((is|was|answer|response|completion|output|human|user|final|overall|gold|kto)_)*"
_NAMES = {
    "media": rf"{_SIDE}(image|img|picture|photo|screenshot|audio|speech|wav|waveform|video|media"
    r"|pixel_value)s?(_(url|uri|path|file|bytes|data|base64|b64|input)s?)?",
    "weight": r"((sample|example|row|instance|loss|importance|pair|chosen|rejected|train)_)?"
    r"weights?|loss_scale",
    "class": r"((class|gold|true)_)?(label|target|class|classe|sentiment|intent|emotion)s?"
    r"(_(text|name|id)s?)?",
    "verdict": rf"{_JUDGED}(label|verdict|judge?ment|feedback|vote|correct|correctness|good|ok"
    r"|valid|desirable|desired|accepted|approved|chosen|preferred|liked|helpful|thumb|thumbs_up"
    r"|pass|passed|success|successful|solved|resolved|positive|safe)s?|kto_tag|like",
    "flag": r"loss|train|training|trainable|learn|keep|include|(\w+_)?loss_masks?",
    "veto": rf"{_JUDGED}(bad|wrong|incorrect|invalid|undesirable|rejected|disliked|thumbs_down"
    r"|negative|failed|tie|tied|swapped|skip|exclude|excluded|ignore|discard|masked|unsafe)",
    "side": r"chosen|rejected|positive|negative",
    "score": rf"{_JUDGED}(score|rating|reward)s?",
    "relevance": r"(is_)?(rel|qrel|relevant|sim|similar|relatedness|grade|click|clicked|match"
    r"|duplicate|selected)s?(_(score|label)s?)?|(\w+_)?(relevanc[ey]|similarity)(_(score|label"
    r"|grade)s?)?|(binary|pair|teacher|rerank|reranker|ce|cross_encoder)_(score|label)s?",
    "reasoning": r"(?!judg|grad|critic|eval|scor|rating|label|quality|difficulty|annot|review)"
    r"(\w+_)?(reasoning|thinking|think|thought|cot|chain_of_thought|rationale"
    r"|scratchpad)s?(_(content|text|trace|step|process|detail|block|trajectory|trajectorie)s?)?"
    r"|analysis",
    "input": r"(\w+_)?(context|ctx|passage|paragraph)s?(_text)?|inputs?(_text)?"
    r"|(answer_)?(choices|options)|initial_reason_steps",
    "option": r"[a-e]|op[a-e]|(option|choice|answer)_?[a-e]|(option|choice)_?\d",
    "document": r"((retrieved|source|reference|supporting|input|db|sql|table)_)?(document|doc"
    r"|article|evidence|background|knowledge|story|table|schema|attachment)s?(_text)?",
    "system": r"sys(tem)?(_(prompt|message|msg|instruction)s?)?",
    "history": r"(\w+_)?history|(previous|prior)_(turns|messages)",
    "tools": r"(available_)?(tools|functions)|(tool|function)_(call|definition|schema|spec)s?",
    "instruction": r"((query|task)_)?instruction",
    "mask": r"(\w+_)?(mask|masked|loss|train|training|trainable|learn|supervised?)(_\w+)?",
    "channel": r"channel",
}
_PATTERNS = {meaning: re.compile(rf"({names})(_?\d+)?") for meaning, names in _NAMES.items()}
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/.*|\S{1,500}\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a"
    r"|mp4|avi|mov|mkv|webm)",
    re.IGNORECASE | re.DOTALL,
)
_PROVENANCE = re.compile(r"source|origin|url|link|id$|thumbnail|avatar|icon|logo")
_IDENTIFIER = re.compile(r"https?://\S+|[!-~]{1,64}|.{1,100}\.(pdf|txt|md|html?|docx?)")
_GOOD = {"good", "correct", "positive", "relevant", "match", "desirable"}
_BAD = re.compile(
    r"bad|poor|wrong|incorrect|invalid|negative|reject(ed)?|undesirable|un(helpful|safe|acceptable)"
    r"|disliked?|(thumbs?.?)?down|fail(ed|ure)?|irrelevant|not.(good|ok|helpful|correct|relevant)|👎"
)
_QUOTE = 20
"""Shorter text may be part of other text by chance."""


@lru_cache(maxsize=1024)
def of_name(name: str) -> frozenset[str]:
    # Capitals may part words, as in isCorrect, or not, as in CoT.
    spellings = (name[:100], re.sub("(?<=[a-z])(?=[A-Z])", "_", name[:100]))
    words = [re.sub(r"[\W_]+", "_", one).strip("_").lower() for one in spellings]
    return frozenset(key for key, names in _PATTERNS.items() if any(map(names.fullmatch, words)))


def of(name: str, value: Any, kind: Kind, texts: list[str], negatives: bool = False) -> str | None:
    """What an unused cell says that the row's own `texts` do not; nothing for mere metadata."""
    may_be = of_name(name)
    if _is_media_file(value) and (may_be or not _PROVENANCE.search(name.lower())):
        return "media"
    if not may_be or is_blank(value := listed(value)):
        return None
    cells = value if isinstance(value, list) else [value]
    is_content = _is_content(value)
    if "media" in may_be and is_content:
        return "media"
    if "weight" in may_be and any(number(cell) not in (1, None) for cell in cells):
        return "weight"
    if kind == "text" and "class" in may_be:
        return "class"
    if kind == "retrieval" and _denies_match(may_be, value, negatives):
        return "relevance"
    if _is_against(may_be, cells, kind) and value not in texts:
        return "verdict"
    if kind == "turn" and "mask" in may_be:
        return "mask"
    if kind == "turn" and "channel" in may_be and value == "analysis":
        return "reasoning"
    if not is_content or is_copy(value, texts):
        return None
    # Beside two answers, reasoning that names neither is the judge's.
    own = kind != "preference" or re.match("(chosen|rejected).(?!rationale)", name.lower())
    if "reasoning" in may_be and kind != "retrieval" and own:
        return "reasoning"
    # A column named for a document may hold only its name.
    if "document" in may_be and not all(_IDENTIFIER.fullmatch(str(cell)) for cell in cells):
        return "input"
    parts = ("input", "instruction") if kind == "retrieval" else _CONTEXTS
    return next((part for part in parts if part in may_be), None)


def options(left: dict[str, Any], texts: list[str]) -> list[str]:
    """Several columns named as a question's options, unless the row's own texts list them."""
    names = [name for name in left if "option" in of_name(name) and not is_blank(left[name])]
    return names if names[1:] and not is_copy([left[name] for name in names], texts) else []


def is_copy(value: Any, texts: list[str]) -> bool:
    """Whether the texts hold all of it already."""
    leaves = [str(leaf).strip() for leaf in _leaves(value)]
    if len(leaves) == 1 and len(leaves[0]) < _QUOTE:
        return leaves[0] in map(str.strip, texts)
    return all(any(leaf in text for text in texts) for leaf in leaves)


def _leaves(value: Any) -> Iterator[Any]:
    stack = [value]
    while stack:
        if isinstance(item := stack.pop(), dict):
            stack += [inner for key, inner in item.items() if key not in ("role", "from")]
        elif isinstance(item, list):
            stack += item
        elif not is_blank(item):
            yield item


def _is_content(value: Any) -> bool:
    """A switch or a count, as in `has_image` and `reasoning: on`, only describes the row."""
    if isinstance(value, list | dict):
        return any(True for _ in _leaves(value))
    return truth(value) is None and number(value) is None


def _is_media_file(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict):  # As `datasets` stores an image or a sound.
        is_stored = isinstance(first.get("bytes"), bytes) and first.keys() <= {"bytes", "path"}
        return is_stored or first.keys() >= {"array", "sampling_rate"}
    return isinstance(first, str) and bool(_MEDIA_FILE.fullmatch(first))


def _is_bad(cell: Any) -> bool:
    if (amount := number(cell)) is not None:
        return amount <= 0
    return truth(cell) is False or bool(_BAD.fullmatch(str(cell)[:40].strip().lower()))


def _is_against(may_be: frozenset[str], cells: list[Any], kind: Kind) -> bool:
    if "side" in may_be and not all(isinstance(cell, bool) for cell in cells):
        return False  # Another answer, which may well be "No".
    # A document's score is no verdict on it, and two answers' scores only confirm their order.
    judges = {"flag", "verdict", "score"} if kind in ("chat", "turn") else {"flag", "verdict"}
    if may_be & judges and any(map(_is_bad, cells)):
        return True
    return "veto" in may_be and len(cells) == 1 and truth(cells[0]) is True


def _denies_match(may_be: frozenset[str], value: Any, negatives: bool) -> bool:
    is_label = "class" in may_be and "verdict" in may_be
    if not (is_label or may_be & {"score", "relevance"}):
        return False
    cells = value if isinstance(value, list) else [value]
    if negatives and isinstance(value, list) and ("score" in may_be or None in map(truth, cells)):
        return False  # A miner's score for each passage.
    suspect = [cell for cell in cells if not (truth(cell) or str(cell).lower() in _GOOD)]
    # A word may be a class, unless it is all that says how a pair is related, as `contradiction`.
    if not negatives:
        return bool(suspect)
    return any(_is_bad(cell) or number(cell) is not None for cell in suspect)
