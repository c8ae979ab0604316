"""Buckets' servers on loopback. Every client gets its address and dummy credentials."""

import contextlib
import itertools
import logging
import select
import socket
import threading

import fsspec
import pytest

SECRET = "dummy-secret-31415"
_BUCKETS = itertools.count()


class Gate:
    """It passes bytes to a server and counts those that come back. While shut, it is down."""

    def __init__(self, target):
        self._target, self.port, self.received, self._open = target, 0, 0, []
        self.open()

    def open(self):
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()

    def shut(self):
        for each in [self._listener, *self._open]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._pass, args=[listener.accept()[0]], daemon=True
                ).start()

    def _pass(self, client):
        with client, socket.create_connection(self._target) as server, contextlib.suppress(OSError):
            self._open.append(client)
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (content := source.recv(2**20)):
                        return
                    self.received += len(content) * (source is server)
                    (client if source is server else server).sendall(content)


@pytest.fixture(autouse=True)
def _nothing_else_is_looked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "XDG_CACHE_HOME": tmp_path / "cache",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "WANDB_MODE": "offline",
        "WANDB_BASE_URL": "http://127.0.0.1:1",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DIR": tmp_path,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture(scope="session")
def _server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()
    server.stop()


@pytest.fixture
def gate(_server, monkeypatch):
    gate = Gate(_server)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{gate.port}")
    yield gate
    gate.shut()


@pytest.fixture
def bucket(gate):
    import boto3

    name = f"bucket-{next(_BUCKETS)}"
    boto3.client("s3", endpoint_url=f"http://127.0.0.1:{gate.port}").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture
def google_bucket(monkeypatch):
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name, value in {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It would ask Google for the bucket's kind.
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{port}",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        yield "gs://bucket"
