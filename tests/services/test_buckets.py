"""Checkpoints, logs, data and models in an S3 server, and in an emulator of Google's."""

import http.server
import json
import os
import signal
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import pytest

import jshard
import jshard.data
import jshard.models
from jshard import checkpoints
from jshard.checkpoints.manifest import list_steps
from jshard.utils.files import lease
from jshard.utils.files.buckets import kvstore_of
from jshard.utils.files.disk import as_path
from tests.data.samples import json_lines, write_megatron, write_tokenizer
from tests.released.surface import run
from tests.scripts.runs import Run, numbers, rows
from tests.services.conftest import SECRET

pytestmark = pytest.mark.services


def send(folder, url):
    as_path(url).fs.put(f"{folder}/", url, recursive=True)


def state_on(step=1, **sizes):
    params = {"w": np.arange(48, dtype=np.float32).reshape(8, 6), "b": jnp.zeros(3, "bfloat16")}
    plan = jshard.make_plan(params, jshard.make_mesh(**sizes))
    state = jshard.init_state(params, optax.adam(1), plan)
    return state.replace(step=state.step + step)


def test_a_checkpoint_moves_between_a_bucket_and_a_disk_and_to_another_mesh(bucket):
    state, like = state_on(data=8), state_on(data=2, model=4)
    for folder in (f"{bucket}/there", "here"):
        with checkpoints.Checkpoints(folder) as saved:
            saved.save(state, info="I")
    send("here", f"{bucket}/sent")
    as_path(bucket).fs.get(f"{bucket}/there/", "fetched", recursive=True)
    for folder in (f"{bucket}/there", f"{bucket}/sent", "fetched"):
        restored = checkpoints.load(folder, like)
        assert restored.info == "I"
        jax.tree.map(np.testing.assert_array_equal, restored.state, state)


def test_padding_and_narrow_integers_come_back(bucket):
    model = jshard.models.quantize(
        jshard.models.create("llama-tiny", layers=1, vocabulary=130), "int4"
    )
    model, plan = jshard.models.shard(
        jshard.models.add_lora(model, rank=2), jshard.make_mesh(data=2, model=4)
    )
    state = jshard.init_state(model, optax.sgd(1), plan)
    with checkpoints.Checkpoints(f"{bucket}/run") as saved:
        saved.save(state)
        jax.tree.map(np.testing.assert_array_equal, saved.restore(state).state, state)


def test_only_a_whole_checkpoint_counts(bucket):
    folder = as_path(f"{bucket}/run")
    with checkpoints.Checkpoints(folder, keep=3) as saved:
        for step in (1, 2, 3, 4):
            saved.save(state_on(step))
    (folder / "step-00000004/jshard.json").unlink()
    next((folder / "step-00000003/zarr/params/w").glob("[0-9]*")).unlink()
    with checkpoints.Checkpoints(folder) as saved:
        assert saved.steps == [2, 3]
        with pytest.warns(jshard.ShardingWarning, match="damaged"):
            assert saved.restore(state_on()).step == 2
        saved.save(state_on(4))
    assert (list_steps(folder), (folder / "step-00000003.damaged").exists()) == ([2, 4], True)


def test_two_live_runs_cannot_share_a_folder_and_one_that_was_cut_off_stops(bucket, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.3)
    with checkpoints.Checkpoints(f"{bucket}/run") as first:
        with pytest.raises(jshard.ShardingError, match="still alive"):
            checkpoints.Checkpoints(f"{bucket}/run")
        monkeypatch.setattr(lease, "SILENCE_SECONDS", 0)
        with checkpoints.Checkpoints(f"{bucket}/run") as second:
            with pytest.raises(jshard.ShardingError, match="took the folder over"):
                first.save(state_on())
            second.save(state_on())
    assert second.steps == [1]


def test_starting_on_ten_times_the_corpus_fetches_no_more(bucket, gate):
    fetched = []
    for count in (2**10, 10 * 2**10):
        documents = np.arange(count * 500).reshape(count, 500) % 251
        write_megatron(f"{count}/corpus", documents)
        send(count, f"{bucket}/{count}")
        before = gate.received
        data = jshard.data.read(f"{bucket}/{count}/corpus", seq=64, mask_documents=True)
        fetched.append(gate.received - before)
        local = jshard.data.read(f"{count}/corpus.bin", seq=64, mask_documents=True)
        assert data.digest == local.digest
        jax.tree.map(np.testing.assert_array_equal, data.batches(8)[3], local.batches(8)[3])
    assert fetched[1] < 1.1 * fetched[0] < documents.size * 2 / 20


def test_records_and_a_model_come_from_a_bucket_and_an_export_goes_there(bucket):
    Path("set").mkdir()
    for split in ("train", "test"):
        Path(f"set/{split}.jsonl").write_text(json_lines([{"text": f"Some {split} words"}] * 9))
    send("set", f"{bucket}/set")
    model = jshard.models.create("llama-tiny", layers=1, vocabulary=260)
    jshard.models.export(model, f"{bucket}/model", tokenizer=write_tokenizer("tokenizer"))
    loaded = jshard.models.load(f"{bucket}/model", mesh=jshard.make_mesh(data=4, model=2))
    jax.tree.map(np.testing.assert_array_equal, loaded, model)
    expected = jshard.data.read("set/train.jsonl", "tokenizer", seq=8).digest
    for pattern in ("set", "set/tr*.jsonl", "set/train.jsonl"):
        assert jshard.data.read(f"{bucket}/{pattern}", f"{bucket}/model", seq=8).digest == expected


def test_a_bucket_that_cannot_be_used_is_refused_with_the_cause(bucket, monkeypatch):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.end_headers()
            self.wfile.write(
                f"<Error><Code>AccessDenied</Code><Message>{SECRET}</Message></Error>".encode()
            )

    def refusal(url):
        with pytest.raises(jshard.ShardingError) as caught:
            jshard.models.finetune(out=url)
        assert SECRET not in str(caught.value)
        return str(caught.value)

    assert "it does not exist" in refusal("s3://missing/run")
    assert "has credentials" in refusal(f"s3://key:{SECRET}@bucket/run")
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        assert "refused the credentials" in refusal(f"{bucket}/run")
        server.shutdown()
    assert "Could not connect" in refusal(f"{bucket}/run")


def test_credentials_for_a_part_of_a_bucket_are_enough(monkeypatch):
    class OnePrefix(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_ours = "prefix=ours%2F" in self.path
            self.send_response(200 if is_ours else 403)
            self.end_headers()
            refusal = b"<Error><Code>AccessDenied</Code></Error>"
            self.wfile.write(b"<ListBucketResult/>" if is_ours else refusal)

    with http.server.HTTPServer(("127.0.0.1", 0), OnePrefix) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(jshard.ShardingError, match="refused the credentials"):
            as_path("s3://shared/theirs/run")
        assert as_path("s3://shared/ours/*.bin").name == "*.bin"
        server.shutdown()


def test_arrays_go_to_the_server_that_a_profile_names(bucket, gate, monkeypatch):
    server = f"http://127.0.0.1:{gate.port}"
    Path("profile").write_text(f"[default]\nendpoint_url = {server}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", "profile")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert kvstore_of(as_path(f"{bucket}/run"))["endpoint"] == server


def test_a_corpus_and_checkpoints_in_googles_storage(google_bucket, monkeypatch):
    with pytest.raises(jshard.ShardingError, match="it does not exist"):
        as_path("gs://missing/run")
    folder, server = as_path(f"{google_bucket}/run"), os.environ["STORAGE_EMULATOR_HOST"]
    monkeypatch.delenv("TENSORSTORE_GCS_HTTP_URL")
    kvstore_of(folder)
    assert os.environ["TENSORSTORE_GCS_HTTP_URL"] == server

    np.arange(256, dtype=np.uint16).tofile("corpus.bin")
    as_path(f"{google_bucket}/corpus.bin").write_bytes(Path("corpus.bin").read_bytes())
    there, here = (jshard.data.read(x, seq=8) for x in (f"{google_bucket}/*.bin", "corpus.bin"))
    jax.tree.map(np.testing.assert_array_equal, there.batches(4)[3], here.batches(4)[3])
    for step in (1, 2):
        with checkpoints.Checkpoints(folder, keep=1) as saved:
            saved.save(state_on(step, data=8))
    assert list_steps(folder) == [2]
    restored = checkpoints.load(folder, state_on(data=2, model=4))
    jax.tree.map(np.testing.assert_array_equal, restored.state, state_on(2))


def test_two_processes_from_scratch_outlive_a_kill_in_a_save_and_an_outage(bucket, gate, tmp_path):
    jshard.models.export(jshard.models.create("llama-tiny", layers=1), "config")
    Path("config/model.safetensors").unlink()
    write_megatron("data/corpus", np.random.default_rng(0).integers(0, 256, (99, 50)))
    for name in ("config", "data"):
        send(name, f"{bucket}/{name}")
    command = ("--model", f"{bucket}/config", "--from-scratch", "--data", f"{bucket}/data/corpus")
    command += ("--batch", 4, "--seq", 16, "--steps", 60, "--cpu-devices", 1, "--processes", 2)
    out = as_path(f"{bucket}/run")
    with Run(*command, "--out", tmp_path / "whole", "--save-every", 0) as whole:
        assert whole.ended() == 0, whole.stderr

    command += ("--out", out, "--save-every", 20)
    with Run(*command) as killed:
        killed.until(lambda: "Saving step 40" in killed.stderr)
        for process in psutil.Process(killed.process.pid).children():
            process.send_signal(signal.SIGKILL)
    assert list_steps(out / "checkpoints") == [20]
    with Run(*command) as resumed:
        resumed.until(lambda: "Saving step 40" in resumed.stderr)
        gate.shut()
        time.sleep(30)
        gate.open()
        assert resumed.ended() == 0, resumed.stderr
        assert "Resuming from the checkpoint of step 20" in resumed.stderr
        assert SECRET not in resumed.stderr + (out / "config.toml").read_text()
    assert len(rows(out)) == 60
    assert numbers(out) == numbers(tmp_path / "whole")
    assert (out / "loss.png").exists()
    found = json.loads(run(f"jshard export --model {out} --step 40 --out {bucket}/tuned --json"))
    assert "model.safetensors" in found["files"]
