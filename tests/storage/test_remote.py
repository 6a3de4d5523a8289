"""HTTP, object stores and commands: the same stream as from the disk, whatever the line does."""

import itertools
import json
import logging
import os
import random
import socket
import sys
import traceback
from itertools import islice
from pathlib import Path

import pytest
from helpers import eventually, labels, make_manifest, make_shards, run, stream, tar_bytes
from servers import Cutter, Scripted, Web, serving

from webloader import MultiWebLoader, ShardError, WebLoader
from webloader.storage.access import Access
from webloader.storage.stores import connect

OPTIONS = {"fields": "png cls", "batch_size": 8, "shuffle": 20}


@pytest.fixture
def local(tmp_path, suffix):
    return make_shards(tmp_path, [40, 3, 30], suffix)


@pytest.fixture
def one(tmp_path, web):
    make_shards(tmp_path, [40])
    return f"{web.url}/shard-000.tar"


def on(root, paths):
    return [f"{root}/{Path(path).name}" for path in paths]


def starts(server):
    return [int(headers["Range"].removeprefix("bytes=").partition("-")[0]) for _, headers in server.requests]


def numbers(urls, **options):
    return labels(WebLoader(urls, fields="cls", batch_size=5, **options))


@pytest.mark.parametrize("ranges", [True, False])
def test_connections_cut_at_random_bytes_change_nothing(web, local, ranges):
    rng = random.Random(0)
    web.ranges, web.faults = ranges, iter([rng.randrange(20_000) for _ in range(12)])
    assert stream(MultiWebLoader(on(web.url, local), processes=1, **OPTIONS)) == stream(WebLoader(local, **OPTIONS))
    assert len(web.requests) > 2 * len(local)


def test_a_retry_starts_at_the_byte_where_it_stopped(web, one):
    web.faults = iter([5000, "429", "503", "stall", "500"])
    assert numbers(one, timeout=4) == list(range(40))
    assert starts(web) == [0, 5000, 5000, 5000, 8000, 8000]


def test_a_server_that_is_slow_to_answer_gets_more_time(web, one):
    web.latency = 0.7
    assert numbers(one, timeout=3) == list(range(40))


@pytest.mark.parametrize(("faults", "cause"), [("503", "HTTP 503"), (2000, "body ended")])
def test_retrying_ends_at_the_timeout(web, one, faults, cause):
    web.ranges, web.faults = False, itertools.repeat(faults)
    with pytest.raises(ShardError, match=f"{cause}.*timeout"):
        numbers(one, timeout=1)


def test_a_server_that_never_answered_is_given_up_soon():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ShardError, match="cannot be reached"):
            numbers(f"http://127.0.0.1:{closed.getsockname()[1]}/x.tar")


@pytest.mark.parametrize("ranges", [True, False])
def test_an_object_that_changed_meanwhile_raises(web, one, tmp_path, ranges):
    web.ranges, web.faults = ranges, iter([5000, lambda: os.utime(tmp_path / "shard-000.tar", (1, 1))])
    with pytest.raises(ShardError, match="changed while it was being read"):
        numbers(one)


def test_what_a_damaged_gzip_gives_does_not_depend_on_how_it_arrives(web, tmp_path):
    (path,) = make_shards(tmp_path, [900], ".tgz")
    Path(path).write_bytes(Path(path).read_bytes()[:-8] + bytes(8))
    web.faults = iter([700_000, 100_000])
    expected = numbers(path, errors="skip")
    assert 0 < len(expected) < 900
    assert numbers(on(web.url, [path]), errors="skip") == numbers(f"pipe:cat {path}", errors="skip") == expected


@pytest.mark.parametrize("status", ["401", "403", "404"])
def test_refusals_raise_at_once_and_keep_secrets(web, one, status, caplog):
    web.faults = iter(["503"] * 3 + [status])
    with caplog.at_level(logging.DEBUG), pytest.raises(ShardError, match=f"HTTP {status}") as caught:
        numbers(one.replace("//", "//me:SECRET@") + "?sig=SECRET", verbose=True)
    assert (caught.value.url, len(web.requests)) == (one, 4)
    assert "trying again" in caplog.text
    assert "SECRET" not in caplog.text + "".join(traceback.format_exception(caught.value, limit=0))


def test_a_glob_on_a_web_server_says_what_to_write_instead(web, one):
    with pytest.raises(ShardError, match="write a range"):
        numbers(f"{web.url}/*.tar")


def test_signed_urls_credentials_and_headers_reach_the_server(web, one):
    loader = WebLoader(one.replace("//", "//me:p%40ss@") + "?a=%2F&b=1", storage_options={"headers": {"X-Key": "k"}})
    assert {sample["__url__"] for sample in loader} == {one}
    ((path, headers),) = web.requests
    assert (path, headers["Authorization"], headers["X-Key"]) == ("/shard-000.tar?a=%2F&b=1", "Basic bWU6cEBzcw==", "k")


def test_redirects_keep_the_range_and_give_other_hosts_no_headers(web, one, tmp_path):
    with serving(Web(tmp_path)) as front:
        web.faults = iter([5000])
        options = {"storage_options": {"headers": {"Authorization": "token"}}}
        assert numbers(f"{front.url}/redirect?{front.url}/redirect?{one}", **options) == list(range(40))
    assert [headers["Authorization"] for _, headers in front.requests] == ["token"] * 4
    assert ([headers["Authorization"] for _, headers in web.requests], starts(web)) == ([None, None], [0, 5000])


def test_a_proxy_from_the_environment_is_used(web, one, tmp_path, monkeypatch):
    with serving(Web(tmp_path)) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert numbers(one) == list(range(40))
    assert ([path for path, _ in proxy.requests], web.requests) == ([one], [])


def test_resuming_a_plain_tar_starts_with_a_range_request_and_a_new_signature(web, local, suffix):
    (url,) = on(web.url, local[:1])
    loader, resumed = (WebLoader(f"{url}?sig={n}", fields="cls", batch_size=5) for n in range(2))
    assert len(list(islice(loader, 4))) == 4
    resumed.load_state_dict(loader.state_dict())
    assert labels(resumed) == list(range(20, 40))
    assert starts(web)[-1] == (19 * 3072 if suffix == ".tar" else 0)


def test_the_next_shards_are_requested_before_they_are_needed(web, tmp_path):
    batches = iter(WebLoader(on(web.url, make_shards(tmp_path, [20] * 9)), fields="cls", batch_size=2))
    next(batches)
    assert eventually(lambda: len(web.requests) == 5, 10)


def test_a_remote_manifest_names_shards_beside_it(web, local, tmp_path):
    make_manifest(local, [40, 3, 30])
    loader = WebLoader(f"{web.url}/sizes.json?sig=1", fields="cls", batch_size=10)
    assert (len(loader), labels(loader)) == (8, list(range(73)))
    (tmp_path / "sizes.json").write_text(json.dumps({Path(local[0]).as_uri(): 40}))
    with pytest.raises(ShardError, match="may not name local files"):
        WebLoader(f"{web.url}/sizes.json")


def test_a_command_gives_the_same_stream(local, suffix):
    url = f"pipe:sleep 30 >/dev/null & cat {Path(local[0]).parent}/shard-{{000..002}}{suffix}"
    assert stream(MultiWebLoader(url, processes=1, **OPTIONS)) == stream(WebLoader(local, **OPTIONS))


def test_a_command_gets_the_programs_environment_as_it_is_at_each_epoch(local, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    loader = MultiWebLoader('pipe:test -z "$PYTHONPATH" && cat "$SHARD"', fields="cls", processes=1)
    for path, count in zip(local, [40, 3], strict=False):
        monkeypatch.setenv("SHARD", path)
        assert len(list(loader)) == count


def test_a_failing_command_raises_with_its_status_and_stderr_even_after_a_whole_shard(local):
    with pytest.raises(ShardError, match=r"exit status 3.*said: quota exceeded"):
        numbers(f"pipe:cat {local[0]}; echo quota exceeded >&2; exit 3")


@pytest.mark.parametrize(
    "url",
    [
        r"pipe:echo https://host/x.tar\?sig=SECRET >&2; false",
        "pipe:echo 'https://me:SECRET@host/get/?token=SECRET' >&2; false",
        "pipe:TOKEN='Bearer SECRET' false",
        "pipe:echo -H 'Authorization: Bearer SECRET' --token=SECRET >&2; false",
        "nowhere://me:ab/SECRET@bucket/x.tar",
    ],
)
def test_secrets_stay_out_of_errors_and_states(url):
    loader = WebLoader(url)
    with pytest.raises(ShardError) as caught:
        list(loader)
    assert "SECRET" not in str(caught.value) + json.dumps(loader.state_dict())


def test_a_missing_driver_names_its_extra():
    # In this process fsspec may have the driver already, and would ask the real store.
    code = "import sys; sys.modules['gcsfs'] = None; import webloader; webloader.WebLoader('gs://bucket/*.tar')"
    assert "'gs' extra" in run(sys.executable, "-c", code, check=False).stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def s3():
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
    client.create_bucket(Bucket="data")
    yield client, port
    client.close()
    server.stop()


@pytest.fixture
def bucket(s3, local, tmp_path):
    client, port = s3
    for path in [*local, make_manifest(local, [40, 3, 30])]:
        client.upload_file(path, "data", f"{tmp_path.name}/{Path(path).name}")
    return f"s3://data/{tmp_path.name}", {"endpoint_url": f"http://127.0.0.1:{port}"}


@pytest.mark.xdist_group("s3")
class TestS3:
    def test_globs_folders_and_manifests(self, bucket, local, suffix):
        root, options = bucket
        for urls in f"{root}/*{suffix}", root, f"{root}/sizes.json", on(root, local):
            assert numbers(urls, storage_options=options) == list(range(73))
        with pytest.raises(ShardError, match="no shard matches"):
            numbers(f"{root}/*.zip", storage_options=options)
        with pytest.raises(ShardError, match=r"nope\.tar: not found"):
            numbers(f"{root}/nope.tar", storage_options=options)

    def test_connections_cut_at_random_bytes_change_nothing(self, s3, bucket, local):
        with serving(Cutter(s3[1], most=os.path.getsize(local[0]))) as cutter:
            loader = MultiWebLoader(
                on(bucket[0], local), processes=1, storage_options={"endpoint_url": cutter.url}, **OPTIONS
            )
            assert stream(loader) == stream(WebLoader(local, **OPTIONS))
        assert cutter.cuts > 0

    def test_a_warm_cache_downloads_nothing(self, s3, bucket, local, tmp_path):
        root, options = bucket
        options = {"storage_options": options, "cache_dir": tmp_path / "cache"}
        assert numbers(on(root, local), **options) == list(range(73))
        for path in local:
            s3[0].delete_object(Bucket="data", Key=f"{tmp_path.name}/{Path(path).name}")
        assert numbers(on(root, local), **options) == list(range(73))

    def test_an_object_that_changed_meanwhile_raises(self, s3, tmp_path):
        (path,) = make_shards(tmp_path, [40], members=lambda ids: ((f"{n}.bin", bytes(400_000)) for n in ids))
        s3[0].upload_file(path, "data", "big.tar")
        options = {"storage_options": {"endpoint_url": f"http://127.0.0.1:{s3[1]}"}, "max_memory": 1 << 20}
        samples = iter(WebLoader("s3://data/big.tar", batch_size=1, **options))
        next(samples)
        s3[0].put_object(Bucket="data", Key="big.tar", Body=Path(path).read_bytes()[:-1] + b"x")
        with pytest.raises(ShardError, match="changed while it was being read"):
            list(samples)

    def test_a_manifest_is_uploaded(self, s3, bucket, local, monkeypatch, tmp_path):
        root, options = bucket
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("AWS_ENDPOINT_URL", options["endpoint_url"])
        run(sys.executable, "-m", "webloader", "index", *on(root, local), "-o", f"{root}/out.json")
        assert len(WebLoader(f"{root}/out.json", storage_options=options)) == 73 and not Path("s3:").exists()

    def test_the_driver_keeps_64_connections(self, bucket):
        store, _ = connect(bucket[0], Access(storage_options=bucket[1]))
        assert store.s3.meta.config.max_pool_connections == 64


def test_a_server_that_ignores_if_match_cannot_mix_two_versions():
    versions = [tar_bytes((f"{n}.bin", bytes([fill]) * 400_000) for n in range(30)) for fill in (1, 2)]

    def answer(handler):
        handler.send_range(versions[0], ETag=f'"{len(versions)}"', Last_Modified="Mon, 05 Jan 2026 10:00:00 GMT")

    with serving(Scripted(answer)) as server:
        options = {"storage_options": {"endpoint_url": server.url}, "max_memory": 1 << 20}
        samples = iter(WebLoader("s3://data/big.tar", batch_size=1, **options))
        next(samples), versions.pop(0)
        with pytest.raises(ShardError, match="changed while it was being read"):
            list(samples)


@pytest.mark.parametrize(
    "query", ["X-Amz-Date=20200101T000000Z&X-Amz-Expires=60", "se=2020-01-01", "Expires=1577836800"]
)
def test_an_expired_signature_is_named(web, query):
    web.faults = itertools.repeat("403")
    with pytest.raises(ShardError, match="signature expired on 2020-01-01"):
        numbers(f"{web.url}/x.tar?{query}")
