"""Pushing through the real client, to a stand-in for the Hub on loopback."""

import base64
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from align.errors import UserError
from align.exporter.hub import HubRepository
from align.utils.files import read_jsonl
from tests.letter_count_task import SOURCES
from tests.utils import run_command

TOKEN = "hf_stand_in_token"
REPO_ID = "team/front"
CONFIG_NAME = "adapter_config.json"


class HubHandler(BaseHTTPRequestHandler):
    """Serves one repository. The server's `failures` maps part of a path to a status."""

    def handle_request(self):
        hub = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status = next((code for part, code in hub.failures.items() if part in self.path), None)
        if self.command != "PUT" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            status = 401
        status, reply = (status, {"error": "Refused"}) if status else self.build_reply(hub, body)
        content = json.dumps(reply).encode()
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = handle_request

    def build_reply(self, hub, body):
        url = f"{hub.url}/{REPO_ID}"
        match self.path.partition("?")[0].replace(REPO_ID, "REPO").split("/")[1:]:
            case ["api", "models", "REPO"] if hub.files is not None:
                siblings = [{"rfilename": name} for name in hub.files]
                return 200, {"id": REPO_ID, "private": hub.is_private, "siblings": siblings}
            case ["api", "repos", "create"] if hub.files is not None:
                return 409, {"url": url}
            case ["api", "repos", "create"]:
                hub.files, hub.is_private = {}, json.loads(body)["visibility"] == "private"
                return 200, {"url": url}
            case ["api", "whoami-v2"]:
                return 200, {"name": "team"}
            case ["api", "validate-yaml"]:
                return 200, {}
            case ["api", "models", "REPO", "preupload", "main"]:
                files = json.loads(body)["files"]
                for file in files:
                    mode = "lfs" if file["path"].endswith(".safetensors") else "regular"
                    file |= {"uploadMode": mode, "shouldIgnore": False}
                return 200, {"files": files}
            case ["REPO.git", "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                for item in objects:
                    item["actions"] = {"upload": {"href": f"{hub.url}/blobs/{item['oid']}"}}
                return 200, {"objects": objects}
            case ["blobs", digest]:
                hub.blobs[digest] = body
                return 200, {}
            case ["api", "models", "REPO", "commit", "main"]:
                for operation in map(json.loads, body.splitlines()):
                    match operation:
                        case {"key": "file", "value": {"path": path, "content": content}}:
                            hub.files[path] = base64.b64decode(content)
                        case {"key": "lfsFile", "value": {"path": path, "oid": digest}}:
                            hub.files[path] = hub.blobs[digest]
                        case {"key": "deletedFile", "value": {"path": path}}:
                            del hub.files[path]
                return 200, {"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 404, {"error": "Repository not found"}

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.is_private, server.blobs, server.failures = None, True, {}, {}
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def push(hub, trained_run, tmp_path, capsys):
    """A function that exports to tmp_path / "out" and pushes, and returns what was printed."""
    arguments = "export", trained_run(), "--slot", 0, "--to", tmp_path / "out", "--push-to-hub"
    return lambda *flags, status=0: run_command(capsys, *arguments, *flags, status=status)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_push_is_private_and_has_no_example_or_path(push, hub, trained_run, tiny_model, tmp_path):
    output = push("front")
    completions = [row["completion"] for row in read_jsonl(trained_run() / "answers.jsonl")]
    texts = [text[:30] for text in SOURCES + completions if len(text) >= 16]
    uploaded = b"".join(hub.files.values())
    local_config = json.loads((tmp_path / "out" / CONFIG_NAME).read_text())

    assert f"private repository {hub.url}/{REPO_ID}" in output
    assert hub.is_private
    assert hub.files | {CONFIG_NAME: b""} == read_files(tmp_path / "out") | {CONFIG_NAME: b""}
    assert local_config["base_model_name_or_path"] == tiny_model
    assert json.loads(hub.files[CONFIG_NAME]) == local_config | {
        "base_model_name_or_path": Path(tiny_model).name
    }
    assert {"adapter_model.safetensors", "tokenizer.json", "chat_template.jinja"} < {*hub.files}
    assert not [
        t for t in texts if t.encode() in uploaded or json.dumps(t)[1:-1].encode() in uploaded
    ]
    assert str(tmp_path.parent).encode() not in uploaded  # it holds the run and the model
    assert b"base_model:" not in hub.files["README.md"]  # the Hub rejects a local model's name


def test_public_push_creates_public_repository(push, hub):
    push(REPO_ID, "--public")

    assert not hub.is_private


def test_merged_push_replaces_earlier_adapter_and_keeps_other_files(push, hub, tmp_path):
    names = "pareto_align.json", "adapter_config.json", "adapter_model.safetensors", "LICENSE"
    hub.files = dict.fromkeys(names, b"")
    push(REPO_ID, "--merge")

    assert hub.files == read_files(tmp_path / "out") | {"LICENSE": b""}


@pytest.mark.parametrize(
    ("is_private", "files", "arguments", "message"),
    [
        (False, {}, [REPO_ID], "is public, so nothing was uploaded"),
        (False, {}, ["front"], "is public, so nothing was uploaded"),
        (True, {}, [REPO_ID, "--public"], "would expose its history"),
        (True, {"config.json": b""}, [REPO_ID], "that `align export` did not write"),
        (True, {"model.gguf": b""}, [REPO_ID], "that `align export` did not write"),
        (True, {}, ["a/b/c"], "'namespace/repo_name'"),
    ],
)
def test_unsuitable_repository_is_unchanged(push, hub, is_private, files, arguments, message):
    hub.is_private, hub.files = is_private, dict(files)

    assert message in push(*arguments, status=2)
    assert (hub.is_private, hub.files, hub.blobs) == (is_private, files, {})


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [("/create", 403, "write access"), ("/blobs/", 400, "Refused"), ("/commit/", 413, "413")],
)
def test_failed_upload_keeps_export_and_commits_nothing(push, hub, tmp_path, path, status, message):
    hub.failures = {path: status}
    error = push(REPO_ID, status=2)

    assert message in error
    assert f"The export is complete in {tmp_path / 'out'}" in error
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    assert not hub.files
    assert TOKEN not in error


@pytest.mark.parametrize(("token", "message"), [("", "hf auth login"), ("hf_x", "write access")])
@pytest.mark.parametrize("repo_id", [REPO_ID, "front"])
def test_missing_or_wrong_token_fails_before_export(
    push, monkeypatch, tmp_path, repo_id, token, message
):
    monkeypatch.setenv("HF_TOKEN", token)

    assert message in push(repo_id, status=2)
    assert not (tmp_path / "out").exists()


def test_unreachable_hub_is_a_user_error(hub, monkeypatch):
    with socket.socket() as closed:  # bound and not listening, so it refuses connections
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")

        with pytest.raises(UserError, match=r"cannot push to team/front: .* Nothing was exported"):
            HubRepository(REPO_ID, is_public=False)
