"""A real S3 server on loopback, and a client that is pointed there alone."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time

import fsspec


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def s3_server():
    """Yields a file system with the bucket `runs`. The environment leads child processes to it too."""
    names = [
        f"-{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    os.environ.pop("AWS_PROFILE", None)
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{ports[0]}", AWS_EC2_METADATA_DISABLED="true",
        NO_PROXY="127.0.0.1", no_proxy="127.0.0.1",
    )  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "weed", "server", "-s3", "-dir", folder, "-ip", "127.0.0.1", "-ip.bind", "127.0.0.1",
            "-master.telemetry=false", "-s3.port.iceberg", "0", "-master.volumeSizeLimitMB", "256",
            "-volume.max", "80", *(f"{name}={port}" for name, port in zip(names, ports, strict=True)),
        ]  # fmt: skip
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server:
            try:
                for attempts_left in range(120, -1, -1):
                    with (
                        contextlib.suppress(OSError),
                        socket.create_connection(("127.0.0.1", ports[0])),
                    ):
                        break
                    assert attempts_left and server.poll() is None, "weed did not start"
                    time.sleep(0.5)
                system = fsspec.filesystem("s3", skip_instance_cache=True)
                system.mkdir("runs")
                system.pipe("runs/ready", bytes(2**20))
                yield system
            finally:
                server.kill()
