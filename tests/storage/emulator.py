"""Calls a test's function beside an emulator of Google Cloud Storage, in a network namespace that has only loopback.

Outside such a namespace, the storage clients would ask a metadata server for credentials.
"""

import fcntl
import json
import os
import pkgutil
import shutil
import socket
import struct
import subprocess
import sys
from http.server import HTTPServer
from pathlib import Path

import pytest

BUCKET = "gs://bucket"
_HOST, _PORT = "127.0.0.1", 9023
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def run_beside_emulator(function, folder):
    command = ["unshare", "--map-root-user", "--net", sys.executable]
    probe = [*command, "-c", "import socket; assert socket.if_nameindex() == [(1, 'lo')]"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("no network namespace with only loopback can be made here")
    arguments = ["-m", "tests.storage.emulator", f"{function.__module__}:{function.__name__}", folder]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-8000:]


def main(function, folder):
    assert socket.if_nameindex() == [(1, "lo")]
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    address, url = f"{_HOST}:{_PORT}", f"http://{_HOST}:{_PORT}"
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("GOOGLE_")]:
        del os.environ[name]
    os.environ.update(
        dict.fromkeys(("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT", "TENSORSTORE_GCS_HTTP_URL"), url),
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        FSSPEC_GS=json.dumps({"token": "anon"}),
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        NO_GCE_CHECK="true",
        HOME=folder,  # A developer's own credentials are not found.
    )
    with emulator():
        pkgutil.resolve_name(function)(Path(folder))


def emulator():
    from gcp_storage_emulator.handlers import objects
    from gcp_storage_emulator.server import create_server

    download = objects.download

    def download_with_generation(request, response, storage):
        """The real service sends this header, and TensorStore needs it to update a file that it has read."""
        download(request, response, storage)
        if response.status < 300:
            stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = stored["generation"]

    objects.download = download_with_generation
    HTTPServer.request_queue_size = 1024  # With the default of 5, most parallel requests wait a second and retry.
    return create_server(_HOST, _PORT, in_memory=True, default_bucket=BUCKET.removeprefix("gs://"))


if __name__ == "__main__":
    main(*sys.argv[1:])
