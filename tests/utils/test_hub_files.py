"""A hub cache with only the needed files, and a stand-in for the hub on this machine."""

import hashlib
import http.server
import json
import shutil
import socket
import threading
import types

import numpy as np
import pytest
from huggingface_hub import constants

import jshard
import jshard.data
from jshard.models import export, generate, load
from jshard.utils.files import hub as hub_files
from tests.models.checkpoints import write_checkpoint
from tests.released.surface import run

NAME, COMMIT = "someone/tiny", "a" * 40


def use_endpoint(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    hub_files._report_lack.cache_clear()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models--someone--tiny"


@pytest.fixture(params=["offline", "down"])
def snapshot(request, cache, monkeypatch):
    for folder in ("refs", f"snapshots/{COMMIT}"):
        (cache / folder).mkdir(parents=True)
    (cache / "refs" / "main").write_text(COMMIT)
    clock = types.SimpleNamespace(sleep=lambda _: pytest.fail("It waits to try again."))
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    with socket.socket() as closed:  # Bound but not listening, so every connection is refused.
        closed.bind(("127.0.0.1", 0))
        use_endpoint(monkeypatch, closed.getsockname()[1])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline")
        yield write_checkpoint(cache / "snapshots" / COMMIT)


def test_the_needed_files_are_enough_and_what_may_be_lacking_is_named(snapshot, tmp_path, capsys):
    out = export(load(NAME), tmp_path / "out")
    text = generate(load(NAME), "a", tokenizer=NAME, max_tokens=1)
    assert text == generate(load(out), "a", tokenizer=out, max_tokens=1)
    said = capsys.readouterr().err
    assert all(name in said for name in ("generation_config.json", "chat_template.jinja"))
    assert "tokenizer.model" not in said  # tokenizer.json holds the same.


def test_weights_in_several_files_are_found(snapshot):
    part = (snapshot / "model.safetensors").rename(snapshot / "part.safetensors")
    with pytest.raises(jshard.ShardingError, match=r"model\.safetensors could not be had"):
        hub_files.weight_files(NAME)
    (snapshot / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"x": part.name}})
    )
    assert hub_files.weight_files(NAME) == [part]


def test_a_model_that_was_never_fetched_is_refused(snapshot):
    with pytest.raises(jshard.ShardingError, match="cannot be reached"):
        hub_files.find_file("someone/other", "tokenizer.json")


@pytest.fixture
def mirror(tmp_path, cache, monkeypatch):
    """As mirrors do, it answers a missing file with a bare 404. Gives the statuses to force."""
    (served := tmp_path / "served").mkdir()
    write_checkpoint(served)
    statuses = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = served / self.path.rpartition("/")[2]
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(statuses.get(path.name, 200 if content else 404))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use_endpoint(monkeypatch, server.server_port)
        yield statuses
        server.shutdown()


def test_a_withheld_file_stops_an_export_only_if_it_matters(mirror, tmp_path):
    mirror.update({"tokenizer.model": 403, "generation_config.json": 403})
    with pytest.raises(jshard.ShardingError, match=r"generation_config\.json could not be had"):
        export(load(NAME), tmp_path / "out")
    del mirror["generation_config.json"]
    assert (export(load(NAME), tmp_path / "out") / "tokenizer.json").exists()


def test_nothing_is_tokenized_for_a_run_without_the_tokenizers_config(snapshot, tmp_path):
    (tmp_path / "a.txt").write_text("words")
    with pytest.raises(jshard.ShardingError, match=r"tokenizer_config\.json could not be had"):
        jshard.data.read(tmp_path / "a.txt", NAME, seq=1, cache=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("snapshot", ["offline"], indirect=True)
def test_a_lora_run_resumes_from_its_own_revision_in_another_dtype(
    snapshot, cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(hub_files, "PINNED", {})
    np.save(tmp_path / "a.npy", np.arange(100) % 7)
    flags = (
        f"--data {tmp_path}/a.npy --seq 8 --batch 8 --lora-rank 2 --no-plot --out {tmp_path}/run"
    )
    run(f"jshard train --model {NAME} {flags} --steps 1")
    newer = shutil.copytree(snapshot, snapshot.with_name("b" * 40))
    (newer / "model.safetensors").write_bytes(b"other weights")
    (cache / "refs" / "main").write_text(newer.name)
    summary = run(f"jshard train --model {NAME} {flags} --steps 2 --dtype bfloat16 --json")
    assert json.loads(summary)["resumed_from"] == 1
    hub_files.PINNED.clear()
    run(f"jshard export --model {tmp_path}/run --out {tmp_path}/tuned")
