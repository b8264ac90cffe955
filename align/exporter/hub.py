"""Uploads an export to a model repository on the Hugging Face Hub, in one commit."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import validate_repo_id

from align.errors import UserError
from align.exporter.records import RECORD_NAME

# Loaders find these by name, so those of an earlier export must not remain beside a new one.
MODEL_FILE_PATTERNS = (
    *("config.json", "model*.safetensors*", "adapter_config.json", "adapter_model.*"),
    *("*processor_config.json", "tokenizer*", "chat_template.jinja", "pytorch_model*"),
)
WEIGHT_SUFFIXES = ".safetensors", ".bin", ".gguf", ".onnx", ".pt", ".pth", ".ckpt", ".h5"
TIMEOUT_SECONDS = 30


class HubRepository:
    """Construction checks the repository and writes nothing, so that it can precede the export."""

    def __init__(self, repo_id: str, is_public: bool) -> None:
        self.repo_id = repo_id
        self.is_public = is_public
        self.api = HfApi(library_name="pareto-align")
        with self._wrap_errors("Nothing was exported."):
            validate_repo_id(repo_id)
            if not get_token():
                raise UserError(
                    "--push-to-hub needs a token. Run `hf auth login`, or set HF_TOKEN."
                )
            if "/" not in repo_id:
                self.repo_id = f"{self.api.whoami()['name']}/{repo_id}"
            try:
                self._list_replaced_files(self.repo_id)
            except HfHubHTTPError as error:
                if error.response.status_code != 404:
                    raise

    def upload_export(self, directory: Path, message: str) -> str:
        """Upload the files of `directory`, and return the repository's URL."""
        with self._wrap_errors(f"The export is complete in {directory}."):
            url = self.api.create_repo(self.repo_id, private=not self.is_public, exist_ok=True)
            paths = {path.name: path for path in sorted(directory.iterdir())}
            stale_names = sorted(self._list_replaced_files(url.repo_id) - paths.keys())
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *map(CommitOperationDelete, stale_names),
                *(CommitOperationAdd(name, _get_content(path)) for name, path in paths.items()),
            ]
            self.api.create_commit(url.repo_id, operations, commit_message=message)
        return str(url)

    def _list_replaced_files(self, repo_id: str) -> set[str]:
        """Return an earlier export's model files. Raise if the repository must not be written."""
        info = self.api.model_info(repo_id, timeout=TIMEOUT_SECONDS)
        # create_repo ignores `private` for a repository that exists.
        if not (info.private or self.is_public):
            raise UserError(
                f"{repo_id} is public, so nothing was uploaded. "
                "Pass --public, or another repository."
            )
        if info.private and self.is_public:
            raise UserError(
                f"{repo_id} is private, and --public would expose its history, so nothing was "
                "uploaded. Omit --public, or change the visibility on the Hub."
            )
        names = {file.rfilename for file in info.siblings or ()}
        replaced = {n for n in names if any(fnmatch(n, pattern) for pattern in MODEL_FILE_PATTERNS)}
        model_names = replaced | {name for name in names if name.endswith(WEIGHT_SUFFIXES)}
        if model_names and RECORD_NAME not in names:
            raise UserError(
                f"{repo_id} holds {min(model_names)} of a model that `align export` did not write, "
                "so nothing was uploaded. Pass a new repository."
            )
        return {name for name in replaced if "/" not in name}

    @contextmanager
    def _wrap_errors(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError, httpx2.HTTPError) as error:
            cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
            status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
            hint = " Use a token with write access to it." if status in (401, 403) else ""
            detail = " ".join(str(cause).split()).rstrip(".")
            raise UserError(f"cannot push to {self.repo_id}: {detail}.{hint} {outcome}") from error


def _get_content(path: Path) -> Path | bytes:
    """Return what to upload for `path`: a local base model's path is reduced to its name."""
    if path.name != "adapter_config.json":
        return path
    config = json.loads(path.read_bytes())
    base_path = Path(config["base_model_name_or_path"])
    if not base_path.is_absolute():
        return path
    return json.dumps(config | {"base_model_name_or_path": base_path.name}, indent=2).encode()
