"""The whole way through a bucket, on a real S3 server: `rclone serve s3`. Without rclone, moto stands in."""

import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from helpers import eventually, labels, make_shards, numbered, run, stream, write_tar

from webloader import MultiWebLoader, ShardDataset, ShardError, WebLoader

ALL = {"fields": "png cls", "shuffle": "all", "batch_size": 8}

pytestmark = pytest.mark.slow


@pytest.fixture
def client(tmp_path, monkeypatch):
    import boto3

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (root := tmp_path / "served").mkdir()
    rclone = ["rclone", "serve", "s3", root, f"--addr=127.0.0.1:{port}", "--auth-key=dummy,dummy", "--config="]
    moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(rclone if shutil.which("rclone") else moto, stderr=subprocess.DEVNULL) as server:
        try:
            assert eventually(listens)
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            client = boto3.client("s3")
            client.create_bucket(Bucket="data")
            yield client
            client.close()
        finally:
            server.kill()


def test_shards_are_indexed_and_shuffled_where_they_lie(client, tmp_path):
    def members(ids):
        return numbered(ids, 200)

    shards = [*make_shards(tmp_path, [20], ".tar", members), *make_shards(tmp_path, [25], ".tgz", members, 20)]
    for shard in shards:
        client.upload_file(shard, "data", f"train/0{shard[-4:]}")
    index = [
        sys.executable,
        "-m",
        "webloader",
        "index",
        "s3://data/train/0.t*",
        "-o",
        "s3://data/train.json",
        "--offsets",
    ]
    run(*index, "--part", "0/2")
    assert "45 samples in 2 shards (1 done before)" in run(*index).stdout

    options = {"storage_options": {"endpoint_url": client.meta.endpoint_url}}
    with MultiWebLoader("s3://data/train.json", processes=1, **ALL, **options) as loader:
        assert stream(loader) == stream(WebLoader(shards, **ALL))
    assert ShardDataset("s3://data/train.json", **options)["00031"]["cls"] == 31

    client.upload_file(write_tar(shards[0], members(range(100, 120))), "data", "train/0.tar")
    with pytest.raises(ShardError, match=r"s3://data/train/0\.tar.*not what its index describes"):
        list(WebLoader("s3://data/train.json", **ALL, **options))
    assert "(1 done before)" in run(*index, "--overwrite").stdout
    assert sorted(labels(WebLoader("s3://data/train.json", **ALL, **options))) == [*range(20, 45), *range(100, 120)]
