"""A real SeaweedFS on loopback, and a gateway that can slow or refuse its requests.

`python -m support.s3 COMMAND...` runs a command beside one server, which all its tests then share.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock
from urllib.parse import quote

from kvcodec.store.tiers import open_tier
from support.servers import free_ports, listening, wait_until

PROGRAM = shutil.which("weed")
MISSING = "needs SeaweedFS's weed on PATH: the store's s3:// tier is not tested"
PORT_VARIABLE = "KVCODEC_TEST_S3_PORT"
BUCKET = "bucket"
KEYS = {"AWS_ACCESS_KEY_ID": "AKIAWRITER7Q2", "AWS_SECRET_ACCESS_KEY": "writer/secret+5Zk"}
READ_ONLY_KEYS = {
    "AWS_ACCESS_KEY_ID": "AKIAREADER4X9",
    "AWS_SECRET_ACCESS_KEY": "reader/secret+8Jm",
}
# SeaweedFS makes an admin of the keys in its environment. Only an admin's write makes a bucket.
_ADMIN_KEYS = {"AWS_ACCESS_KEY_ID": "AKIAADMIN1B6", "AWS_SECRET_ACCESS_KEY": "admin/secret+3Tc"}
_ALLOWED = [(KEYS, ["Read", "List", "Write"]), (READ_ONLY_KEYS, ["Read", "List"])]


def static_keys():
    """Returns a context in which `KEYS` are the only AWS settings, and no proxy is used."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return mock.patch.dict(os.environ, others | KEYS | {"NO_PROXY": "127.0.0.1"}, clear=True)


def url_at(port, prefix="", bucket=BUCKET):
    return f"s3://{bucket}/{quote(prefix)}?endpoint=http://127.0.0.1:{port}"


def tier_at(url, timeout=10):
    return contextlib.closing(open_tier(url, None, timeout))


class Endpoint:
    """A SeaweedFS with one bucket, at a port on loopback."""

    def __init__(self, port):
        self.port = port

    def url(self, prefix=""):
        return url_at(self.port, prefix)

    def client(self, prefix="", keys=KEYS, port=None):
        """Returns obstore's own view of the objects under a prefix."""
        from obstore.store import S3Store

        return S3Store(
            BUCKET,
            prefix=prefix or None,
            endpoint=f"http://127.0.0.1:{port or self.port}",
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
            **{name.removeprefix("AWS_").lower(): value for name, value in keys.items()},
        )

    def wait_for_writes(self):
        """SeaweedFS 4.18 answers after 2 s, but holds back all writes but the first for 15 s."""
        from obstore.exceptions import BaseError

        admin = self.client(keys=_ADMIN_KEYS)

        def takes_writes():
            self._require_running()
            with contextlib.suppress(BaseError, OSError):
                for _ in range(2):
                    admin.put("ready", bytes(4096))
                return True

        wait_until(takes_writes, seconds=60)

    def _require_running(self):
        pass


class Seaweed(Endpoint):
    """A server's process. A `with` block sets static keys, and kills it at its end.

    Args:
        waits: whether `start` waits until it takes writes.
    """

    def __init__(self, folder, *, waits=True):
        self._folder, self._waits = Path(folder), waits
        self._folder.mkdir(parents=True, exist_ok=True)
        identities = [
            {
                "name": key,
                "credentials": [{"accessKey": key, "secretKey": secret}],
                "actions": actions,
            }
            for keys, actions in _ALLOWED
            for key, secret in [keys.values()]
        ]
        (self._folder / "s3.json").write_text(json.dumps({"identities": identities}))
        parts = ("s3", "master", "volume", "filer")
        names = [f"{part}.{port}" for part in parts for port in ("port", "port.grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        super().__init__(self._ports["s3.port"])
        self._settings = self._ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",  # It then holds no election.
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
        }

    def start(self):
        """Starts the server, or starts it again with the objects that it had."""
        # With its old election state, the master would wait for peers.
        shutil.rmtree(self._folder / f"m{self._ports['master.port']}", ignore_errors=True)
        flags = [f"-{name}={value}" for name, value in self._settings.items()]
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [PROGRAM, "-logtostderr", "server", *flags],
                cwd=self._folder,
                env=os.environ | _ADMIN_KEYS,
                stdout=log,
                stderr=log,
            )
        if self._waits:
            self.wait_for_writes()

    def _require_running(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()
        for port in self._ports.values():  # It has no setting for where these go.
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(static_keys())
            stack.callback(self.kill)
            self.start()
            self._lastly = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._lastly.close()


def refusal(status, code, details=""):
    """Returns an S3 error as a `Gateway`'s `answer` gives it."""
    return status, f"<Error><Code>{code}</Code>{details}</Error>".encode()


class Gateway:
    """Passes HTTP requests on to a port, as the `serve` of `listening`.

    Attributes:
        answer: is given each request's method, path and whole head. It may wait, and may return a
            status and a body, which the client then gets in place of the server's reply.
        requests: the method and path of each request so far.
    """

    def __init__(self, port):
        self._port, self.answer, self.requests = port, lambda *_: None, []

    def delay(self, seconds):
        self.answer = lambda *_: time.sleep(seconds)

    def __call__(self, near):
        with socket.create_connection(("127.0.0.1", self._port)) as far:
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=_relay, args=(far, near))
            replies.start()
            try:
                with near.makefile("rb") as requests:
                    while self._pass_one(requests, near, far):
                        pass
            finally:
                far.shutdown(socket.SHUT_RDWR)
                replies.join()

    def _pass_one(self, requests, near, far):
        head, size = b"", 0
        while (line := requests.readline()).strip():
            head += line
            if line.lower().startswith(b"content-length:"):
                size = int(line.partition(b":")[2])
        if not head:
            return False
        body, (method, path, _) = requests.read(size), head.decode().split(" ", 2)
        self.requests.append((method, path))
        answer = self.answer(method, path, head.decode())
        if answer is None:
            far.sendall(head + b"\r\n" + body)
        else:
            status, text = answer
            reply = f"HTTP/1.1 {status} Refused\r\nContent-Length: {len(text)}\r\n\r\n".encode()
            near.sendall(reply if method == "HEAD" else reply + text)
        return True


def _relay(source, target):
    buffer = memoryview(bytearray(1 << 20))
    with contextlib.suppress(OSError):
        while size := source.recv_into(buffer):
            target.sendall(buffer[:size])
        target.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def gateway_to(port):
    """Yields a `Gateway` that listens at its own `port`."""
    gateway = Gateway(port)
    with listening(gateway) as gateway.port:
        yield gateway


class Prefix:
    """One test's part of the bucket. Requests to its `watched_url` pass its `gateway`."""

    def __init__(self, endpoint, prefix, gateway):
        self.prefix, self.gateway, self.client = prefix, gateway, endpoint.client(prefix)
        self.url, self.watched_url = endpoint.url(prefix), url_at(gateway.port, prefix)

    def objects(self):
        """Maps each object's name to its bytes."""
        names = [each["path"] for each in self.client.list().collect()]
        return {name: bytes(self.client.get(name).bytes()) for name in names}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Seaweed(folder, waits=False) as server:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {PORT_VARIABLE: str(server.port)}))
