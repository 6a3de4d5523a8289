"""The real drivers of the Hub, GCS and Azure, against stand-ins that count requests. S3 is in test_remote.py."""

import gzip
import json
import os
import pickle
import random
from pathlib import Path

import fsspec
import pytest
from commands import facts
from helpers import ROOT, labels, stream, tar_bytes
from servers import serving
from standins import Azure, Gcs, Hub, Store, commit

from webloader import MultiWebLoader, ShardError, StateError, WebLoader
from webloader.sources.manifest import find_shards
from webloader.storage.access import Access, DownloadState
from webloader.storage.fetch import fetch
from webloader.storage.remote import Interrupted, retry_after
from webloader.storage.stores import classify

pytestmark = pytest.mark.xdist_group("stores")


def shard(numbers, padding=0):
    noise = random.Random(numbers[0]).randbytes(padding)
    return tar_bytes(member for n in numbers for member in ((f"{n}.cls", b"%d" % n), (f"{n}.bin", noise)))


FILES = {f"train/{n}.tar": shard(range(5 * n, 5 * n + 5)) for n in range(3)} | {
    "train/sizes.json": json.dumps({f"{n}.tar": 5 for n in range(3)}).encode(),
    "big/0.tar": shard(range(12), 1 << 20),
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No driver may look for credentials, probe for a cloud or report its use. Workers inherit this."""
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_", "HF_"))]:
        monkeypatch.delenv(name)
    for name in "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "GCSFS_NO_TELEMETRY", "NO_GCE_CHECK":
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # it may be imported already
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


def standing_in(handler, root, options):
    with serving(Store(handler, FILES)) as server:
        server.root, server.options = root, options(server.url)
        yield server


@pytest.fixture
def hub():
    yield from standing_in(Hub, "hf://datasets/me/data", lambda url: {"endpoint": url, "token": "dummy"})


@pytest.fixture
def gcs():
    yield from standing_in(Gcs, "gs://data", lambda url: {"endpoint_url": url, "token": "anon", "project": "dummy"})


@pytest.fixture
def azure():
    def options(url):
        return {"connection_string": f"AccountName=acct;AccountKey=ZHVtbXk=;BlobEndpoint={url}/acct"}

    yield from standing_in(Azure, "az://data", options)


@pytest.fixture(params=["hub", "gcs", "azure"])
def store(request):
    return request.getfixturevalue(request.param)


def loader(store, path, kind=WebLoader, **options):
    return kind(f"{store.root}/{path}", fields="cls", batch_size=1, storage_options=store.options, **options)


def test_globs_folders_manifests_and_names(store):
    for path in "train/*.tar", "train", "train/", "t*/*.tar", "train/sizes.json", "train/{0..2}.tar":
        samples = list(WebLoader(f"{store.root}/{path}", fields="cls __url__", storage_options=store.options))
        assert samples == [(n, f"{store.root}/train/{n // 5}.tar") for n in range(15)]
    with pytest.raises(ShardError, match=r"nope\.tar: (not found|HTTP 404)"):
        list(loader(store, "train/nope.tar"))


def test_the_bytes_of_many_ranges_are_the_objects(store):
    chunks = fetch(f"{store.root}/big/0.tar", 77, Access(storage_options=store.options), DownloadState())
    assert b"".join(chunks) == FILES["big/0.tar"][77:]
    assert 1 < store.calls.count("download") < 10


@pytest.mark.parametrize("name", ["gcs", "azure"])
def test_an_object_that_changed_meanwhile_raises(request, name):
    store = request.getfixturevalue(name)
    batches = iter(loader(store, "big/*.tar", max_memory=1 << 20))
    next(batches)
    store.replace("big/0.tar", shard(range(10, 22), 1 << 20))
    with pytest.raises(ShardError, match="changed while it was being read"):
        list(batches)


@pytest.mark.parametrize(("path", "calls"), [("big/0.tar", 1), ("train/sizes.json", 1), ("big/*.tar", 6)])
def test_the_hubs_api_is_asked_a_few_times_and_only_by_the_constructor(hub, path, calls):
    hub.history = [FILES | {f"big/{n}.parquet": b"" for n in range(2499)}]
    access = Access(storage_options=hub.options)
    urls = find_shards(f"{hub.root}/{path}", access).urls
    assert hub.calls.count("api") == calls
    hub.calls.clear()
    for url in urls:
        data = b"".join(fetch(url, 0, pickle.loads(pickle.dumps(access)), DownloadState()))
        assert data == FILES[url.removeprefix(f"{hub.root}/")]
    assert (set(hub.calls), hub.calls.count("resolve")) == ({"resolve", "download"}, len(urls))


def test_the_reader_process_gets_the_commit_that_the_constructor_saw(hub):
    with loader(hub, "train/{0..2}.tar", MultiWebLoader, processes=1) as batches:
        hub.replace("train/1.tar", shard([99]))
        assert labels(batches) == list(range(15))
    assert hub.calls.count("api") == 1
    assert labels(loader(hub, "train/1.tar")) == [99]


@pytest.mark.parametrize("revision", ["v1", "refs/convert/parquet", "a%2Fb", commit(0)])
def test_names_keep_the_revision_as_the_driver_lists_it(hub, revision):
    found = find_shards(f"{hub.root}@{revision}/train/*.tar", Access(storage_options=hub.options)).urls
    assert found == [f"{hub.root}@{revision}/train/{n}.tar" for n in range(3)]


def test_a_named_commit_needs_no_api(hub):
    hub.root += f"@{commit(0)}"
    assert labels(loader(hub, "train/0.tar")) == list(range(5))
    assert hub.calls == ["resolve", "download"]


def test_a_spent_quota_is_waited_out(hub):
    def twice(handler):
        hub.refusal = twice if len(hub.calls) < 2 else None
        handler.send(429, Retry_After=0)

    hub.refusal = twice
    assert labels(loader(hub, "train/0.tar")) == list(range(5))


@pytest.mark.parametrize(("path", "look_ups"), [("big/*.tar", 0), ("big/0.tar", 1)])
def test_gcs_is_not_looked_up_for_each_range(gcs, path, look_ups):
    access = Access(storage_options=gcs.options)
    (url,) = find_shards(f"{gcs.root}/{path}", access).urls
    fsspec.filesystem("gs", **gcs.options).invalidate_cache()
    gcs.calls.clear()
    assert b"".join(fetch(url, 0, pickle.loads(pickle.dumps(access)), DownloadState())) == FILES["big/0.tar"]
    assert gcs.calls.count("look-up") == look_ups
    assert {"generation=1" in path for path, _ in gcs.requests if path.startswith("/download")} == {True}


@pytest.mark.parametrize("path", ["train/0.tar", "train/*.tar"])
@pytest.mark.parametrize(
    ("name", "status", "message", "remedy"),
    [
        ("gcs", 403, "no storage.objects.get access", "Check the credentials"),
        ("gcs", 401, "Anonymous caller", "Check the credentials"),
        ("gcs", 400, "Bucket is a requester pays bucket but no user project provided.", "requester_pays"),
        ("gcs", 400, "The user project is invalid.", "storage_options"),
        ("azure", 403, "", "Check the credentials"),
        ("hub", 403, "", "Check the credentials"),
    ],
)
def test_a_refusal_is_raised_at_once(request, name, status, message, remedy, path):
    store = request.getfixturevalue(name)
    store.refusal = lambda handler: handler.send_json({"error": {"code": status, "message": message}}, status)
    with pytest.raises(ShardError, match=remedy):
        list(loader(store, path, timeout=20))
    assert len(store.calls) <= 4


@pytest.mark.parametrize("path", ["train/*.tar", "train", "train/sizes.json"])
@pytest.mark.parametrize("root", ["abfs://data@acct.dfs.core.windows.net", "abfss://data@acct.blob.core.windows.net"])
def test_an_azure_account_in_the_url_is_kept(azure, root, path):
    azure.root = root
    found = find_shards(f"{root}/{path}", Access(storage_options=azure.options)).urls
    assert found == [f"{root}/train/{n}.tar" for n in range(3)]
    assert labels(loader(azure, path)) == list(range(15))


def test_a_released_state_of_a_listing_without_the_account(azure):
    state = json.loads((ROOT / "tests/legacy/fixtures/state-v1-azure.json").read_text())
    azure.root = "abfs://data@acct.dfs.core.windows.net"
    (resumed := loader(azure, "train/*.tar")).load_state_dict(state)
    assert labels(resumed) == list(range(7, 15))
    with pytest.raises(StateError, match="shards="):
        loader(azure, "train/[01].tar").load_state_dict(state)


def test_a_driver_that_is_not_asynchronous():
    fsspec.filesystem("memory").pipe("/stores/0.tar", FILES["big/0.tar"])
    assert b"".join(fetch("memory://stores/0.tar", 0, Access(), DownloadState())) == FILES["big/0.tar"]
    assert labels(WebLoader("memory://stores/*.tar", fields="cls", batch_size=5)) == list(range(12))
    fsspec.filesystem("memory").rm("/stores/0.tar")


@pytest.mark.parametrize("name", ["0.tar", "0.tgz"])
def test_a_true_shuffle_reads_ranges_of_any_store(store, tmp_path, name):
    data = shard(range(12), 1 << 18)
    (tmp_path / name).write_bytes(gzip.compress(data, 1) if name.endswith("gz") else data)
    facts("index", tmp_path / name, "-o", tmp_path / "all.json", "--offsets")
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        store.replace(f"indexed/{path.relative_to(tmp_path)}", path.read_bytes())
    options = {"fields": "bin cls", "shuffle": "all", "batch_size": 3}
    remote = WebLoader(f"{store.root}/indexed/all.json", storage_options=store.options, **options)
    assert stream(remote) == stream(WebLoader(tmp_path / name, **options))


def test_a_file_of_the_hub_is_resolved_once_for_all_its_ranges(hub):
    hub.history = [{"big.tar": (data := bytes(5 << 20))}]
    assert b"".join(fetch(f"{hub.root}/big.tar", 0, Access(storage_options=hub.options), DownloadState())) == data
    assert hub.calls.count("resolve") == 1 and hub.calls.count("download") > 1


def test_the_hubs_rate_limit_says_how_long_to_wait():
    assert retry_after({"RateLimit": '"resolvers";r=0;t=170'}) == 170
    assert retry_after({"RateLimit": '"resolvers";r=2990;t=170'}) == 0


def test_a_failed_renewal_of_credentials_may_pass_but_their_absence_does_not():
    from botocore.exceptions import CredentialRetrievalError, NoCredentialsError

    assert isinstance(classify(CredentialRetrievalError(provider="process", error_msg="busy")), Interrupted)
    assert "access refused" in str(classify(NoCredentialsError()))
