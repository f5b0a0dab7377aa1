"""Telling secrets from other settings, so that none is written to a run folder or a crontab.

No list of names finds every secret, so a variable is written down only if it is plainly a setting.
The job gets it either way. A shell line cannot be withheld, only refused, so that takes evidence.
"""

import os
import re
from collections.abc import Mapping
from itertools import groupby
from urllib.parse import unquote, urlsplit

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASS(WORD|WD|PHRASE|CODE)?|PWD|CRED(ENTIAL)?S?|(?<!WC)KEY|JWT|BEARER"
    r"|AUTH(ORIZATION)?|WEBHOOK|DSN|COOKIE|SIGNATURE|CONN(ECTION)?_STR(ING)?)\d*([_-]|$)"
    r"|(^|[_-])(PAT|PW|PSK|SAS|SIG|OTP|SALT|PIN$)([_-]|$)",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"://[^/\s:@]*:[^/\s@$][^/\s@]*@"  # a URL's password, unless it is a shell variable
    r"|https?://\w{20,}@"  # a token as the user, as in Sentry's DSNs
    r"|://(hooks\.[\w.-]+/\w+|[^\s$]*hook[^\s$]*(?=/[\w-]{20}))/\w"  # a webhook is its own key
    r"|/bot\d+:[\w-]{20}"
    r"|\b(hf_|gh[pous]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v1_|AIza|eyJ)[\w-]{20}"
    r"|\bAKIA[A-Z0-9]{16}|PRIVATE KEY-----"
    r"|(--(token|password|api-key)|\bwandb login|\bBearer|(?i:authorization: *(basic|token)"
    r"|-(token|key):))\s+[\"']?[^\s$\"'`-]"
    r"|\bcurl\b.*\s(-u|--user)[\s=]*[\"']?[^\s:]+:[^\s$\"'`]"
)
TOKEN = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|sk-|xox[a-z]-|wandb_v1_)[\w-]{0,80}?[A-Za-z0-9]{20}"
    r"|\bsk-(proj|ant)-[\w-]{30}|\bglpat-[\w-]{20}|\bAIza[\w-]{35}|\bAKIA[A-Z0-9]{16}"
    r"|PRIVATE KEY-----(\s|\\n)+[A-Za-z0-9+/]{20}|://hooks\.slack\.com/services/\w+/\w+/\w{20}"
)
"""Credentials by their well-known shapes, which can be told from anything else in a program."""
READ_IT_INSTEAD = (
    "this looks like a secret, and would be stored in the run folder. Read it from os.environ in "
    "your code, and hand it to the job with slurm.env."
)
_ASSIGNED = re.compile(
    r"""(?<![\w-])([\w-]+)=["']?(?!(?:true|false|0|1)(?:$|[\s,;"']))(?=([^\s$"'`/~][\w+-]*))""",
    re.IGNORECASE,
)
"""A name that is given anything but a variable, a command's output, a path or a truth value."""

_OF_A_LIBRARY = re.compile(
    r"(NCCL|GLOO|UCX|FI|OMPI|I_MPI|CUDA|CUBLAS|CUDNN|NVIDIA|ROCR|HIP|HSA|(PY)?TORCH[A-Z]*|TRITON"
    r"|OMP|GOMP|KMP|MKL|OPENBLAS|MALLOC|GLIBC|LD|LC|XDG|SSL|HF|HUGGINGFACE|TRANSFORMERS|DATASETS"
    r"|TOKENIZERS|ACCELERATE|DS|DEEPSPEED|BNB|WANDB|MLFLOW|SLURM|SBATCH)_\w+"
    r"|PYTHON[A-Z]+|LANG|TZ|CC|CXX|(?i:(https?|all|no)_proxy)"
)
_OF_A_SETTING = re.compile(
    r"(\w+_)?(DEBUG|LEVEL|MODE|BACKEND|DEVICES?|IFNAME|THREADS|WORKERS|SIZE|BYTES|TIMEOUT|SEED"
    r"|VERSION|REGION|PROJECT|EXPERIMENT|TAGS?|NOTES?)",
    re.IGNORECASE,
)
_OF_A_PLACE = re.compile(r"\w*(PATH|FILE|DIR|HOME|ROOT|CACHE)", re.IGNORECASE)
_SWITCH = re.compile(r"|[01]|true|false|yes|no|on|off", re.IGNORECASE)
_PLAIN = re.compile(
    r"-?\d{1,5}(\.\d{1,6})?(e-?\d+)?|none|null|auto|all|debug|info|warn(ing)?|error|(on|off)line",
    re.IGNORECASE,
)


def is_setting(name: str, value: str) -> bool:
    """Whether a variable is plainly no secret, so that it may be written down."""
    if _SWITCH.fullmatch(value):
        return True
    if holds_secret(value):
        return False
    paths = [part for part in value.split(":") if part]
    if paths and all(re.match(r"(~|\.\.?)?/(?!/)", path) for path in paths):
        # A key in base64 may start with a slash too.
        unseen = [path for path in paths if not os.path.lexists(path)]
        named_so = _OF_A_PLACE.fullmatch(name) or not _SECRET_NAME.search(name)
        return not unseen or bool(named_so and not any(map(_is_random, unseen)))
    if _SECRET_NAME.search(name) or _is_random(value) or re.search(r":\S*@", value):
        return False
    if "://" in value:
        return bool(_OF_A_LIBRARY.fullmatch(name)) and not re.search("[?#]", value)
    known = (_OF_A_LIBRARY, _OF_A_SETTING, _OF_A_PLACE)
    return any(names.fullmatch(name) for names in known) or bool(_PLAIN.fullmatch(value))


def holds_secret(line: str) -> bool:
    """Whether a shell line or an option spells a secret out, as opposed to reading one."""
    # Random text in one letter case is more often a commit or a checksum.
    return bool(_SECRET_VALUE.search(line)) or any(
        _SECRET_NAME.search(name) or (_is_random(value) and not value.islower())
        for name, value in _ASSIGNED.findall(line)
    )


def public(env: Mapping[str, str | None]) -> dict[str, str | None]:
    """`env` as it may be stored: all but plain settings become null, which means "as inherited"."""
    return {
        name: value if value is not None and is_setting(name, value) else None
        for name, value in env.items()
    }


def masked(text: str) -> str:
    """A library's message without the credentials in its URLs, or those of the environment."""
    for name, value in os.environ.items():
        if len(value) > 5 and _SECRET_NAME.search(name) and not is_setting(name, value):
            text = text.replace(value, "...")
    return re.sub(r"(?<=://)\S*@|(?<=\?)\w+=\S*", "...", text)


def without_login(url: str) -> tuple[str, tuple[str, str] | None]:
    """A URL without its `user:password@`, and those two."""
    parts = urlsplit(url)
    login, at, host = parts.netloc.rpartition("@")
    user, _, password = login.partition(":")
    return parts._replace(netloc=host).geturl(), (unquote(user), unquote(password)) if at else None


def _is_random(text: str) -> bool:
    """Whether a long word in it changes between digits and letter cases more often than names."""
    return any(
        3 * len(list(groupby(word, lambda sign: (sign.isdigit(), sign.isupper())))) > len(word)
        for word in re.findall(r"[A-Za-z0-9]{20,}", text)
    )
