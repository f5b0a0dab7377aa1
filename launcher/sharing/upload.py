"""One commit to a repository of the hub, through its own client."""

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from launcher import secrets
from launcher.artifacts.repository import FAILURES, status
from launcher.errors import InputError, RunError
from launcher.merging.inputs import some
from launcher.sharing.parcel import Parcel

_OF_A_MODEL = (".safetensors", ".bin", ".gguf", "config.json", ".index.json", ".jinja", "Modelfile")
_LOG_IN = "Set HF_TOKEN to a token that may write, or run `hf auth login`."


def require_name(name: str, what: str) -> None:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        raise InputError(
            f'{what}: "{name}" is not a name on the hub, such as owner/name.'
        ) from None


def upload(parcel: Parcel, repository: str, public: bool, replace: bool) -> tuple[str, bool]:
    """The commit's address, and whether the repository is private."""
    if not get_token():
        raise InputError(f"No token is set. {_LOG_IN}")
    api = HfApi()
    try:
        repository = api.create_repo(repository, private=not public, exist_ok=True).repo_id
        info = api.model_info(repository)
        if not (info.private or public):
            raise InputError(
                f"{repository} exists and is public, so nothing was uploaded. Add --public if "
                "everyone may have this model."
            )
        there = [one.rfilename for one in info.siblings or ()]
        stale = [name for name in there if name.endswith(_OF_A_MODEL) and name not in parcel.files]
        if stale and not replace:
            raise InputError(
                f"{repository} holds another model's {some(stale)}, which would be loaded with "
                "this one. Choose another repository, or add --replace to delete those files."
            )
        changes: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name, is_folder=False) for name in stale),
            *(CommitOperationAdd(name, content) for name, content in parcel.files.items()),
        ]
        commit = api.create_commit(
            repository, changes, commit_message="Upload with launcher", parent_commit=info.sha
        )
    except errors.OfflineModeIsEnabled:
        raise InputError("HF_HUB_OFFLINE forbids an upload. Unset it.") from None
    except (*FAILURES, RuntimeError, ValueError) as error:
        raise _problem(error, repository) from None
    return str(commit.commit_url), bool(info.private)


def _problem(error: Exception, repository: str) -> Exception:
    said = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
    said = secrets.masked(said.replace(get_token() or "\0", "***")).rstrip(".")
    if isinstance(error, errors.HfHubHTTPError) and status(error) in (401, 403):
        return InputError(f"The hub does not let you write to {repository} ({said}). {_LOG_IN}")
    return RunError(
        f"The upload to {repository} failed, and no commit was made: {said}. Give the command "
        "again, from a node that reaches the hub."
    )
