"""Real Valkey or Redis servers on loopback, for the tests and the benchmarks."""

import contextlib
import shutil
import socket
import subprocess
import threading
import time

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")
MISSING = "needs valkey-server or redis-server: the store's server tier is not tested"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def wait_until(holds, seconds=30):
    """Polls `holds` until it returns true, and fails after `seconds`."""
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


class Server:
    """A server process on a free port, which a `with` block kills at its end.

    `settings` are those of its config, with _ for -. `{spare}` in one stands for another free port.
    """

    def __init__(self, folder, **settings):
        import valkey

        self.port, self.spare = free_ports(2)
        self.url = f"redis://127.0.0.1:{self.port}"
        folder.mkdir(parents=True, exist_ok=True)
        settings = {"bind": "127.0.0.1", "port": self.port, "save": "", "dir": folder} | settings
        self._command = [PROGRAM, "--logfile", "log"]
        for name, value in settings.items():
            self._command += [f"--{name.replace('_', '-')}", str(value).format(spare=self.spare)]
        self._folder = folder
        self.client = valkey.Valkey("127.0.0.1", self.port, password=settings.get("requirepass"))
        self.start()

    def start(self):
        import valkey

        def answers():
            assert self.process.poll() is None, (self._folder / "log").read_text()
            with contextlib.suppress(valkey.ConnectionError):
                return self.client.ping()

        self.process = subprocess.Popen(self._command, cwd=self._folder)
        wait_until(answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cluster(self, *arguments):
        return self.client.execute_command("CLUSTER", *arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()


@contextlib.contextmanager
def cluster(folder, **settings):
    """Runs a cluster of three primaries, which share the 16,384 hash slots evenly."""
    settings |= {"cluster_enabled": "yes", "cluster_port": "{spare}"}
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Server(folder / str(i), **settings)) for i in range(3)]
        for i, node in enumerate(nodes):
            node.cluster("ADDSLOTSRANGE", 16384 * i // 3, 16384 * (i + 1) // 3 - 1)
            node.cluster("SET-CONFIG-EPOCH", i + 1)
        for node, other in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
            node.cluster("MEET", "127.0.0.1", other.port, other.spare)
        wait_until(lambda: all(b"cluster_state:ok" in node.cluster("INFO") for node in nodes))
        yield nodes


@contextlib.contextmanager
def listening(serve):
    """Yields a free port, and calls `serve(socket)` on a thread for each connection to it."""
    listener, accepted, threads = socket.create_server(("127.0.0.1", 0)), [], []
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)  # A link holds few bytes.

    def serve_until_closed(connection):
        with connection, contextlib.suppress(OSError):
            serve(connection)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                accepted.append(listener.accept()[0])
                threads.append(threading.Thread(target=serve_until_closed, args=accepted[-1:]))
                threads[-1].start()

    acceptor = threading.Thread(target=accept)
    acceptor.start()
    with listener:
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            acceptor.join()
            for connection, thread in zip(accepted, threads, strict=True):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
                thread.join()


class Link:
    """Relays connections to a port, as the `serve` of `listening`.

    `pace` maps "requests" or "replies" to the bytes that a connection passes every 20 ms.
    """

    def __init__(self, port):
        self.port, self.pace = port, {}

    def __call__(self, near):
        with socket.create_connection(("127.0.0.1", self.port)) as far:
            replies = threading.Thread(target=self._relay, args=(far, near, "replies"))
            replies.start()
            self._relay(near, far, "requests")
            replies.join()

    def _relay(self, source, target, direction):
        with contextlib.suppress(OSError):
            while source.recv(1, socket.MSG_PEEK):
                if direction in self.pace:
                    time.sleep(0.02)
                target.sendall(source.recv(self.pace.get(direction, 1 << 20)))
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def certificate(folder, name, subject):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    key, cert = folder / f"{name}.key", folder / f"{name}.crt"
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={subject}"]
    files = ["-keyout", key, "-out", cert]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return cert, key
