"""Lists of shards and their counts, as people have them."""

import gzip
import json
from pathlib import Path

import pytest
from helpers import labels, make_shards

from webloader import ShardError, WebLoader
from webloader.sources.manifest import MAX_MANIFEST_SIZE, find_shards
from webloader.storage.access import Access

NAMES, COUNTS = ["shard-000.tar", "shard-001.tar", "shard-002.tar"], [3, 0, 4]
PAIRS = list(zip(NAMES, COUNTS, strict=True))


@pytest.fixture(params=["local", "web"])
def root(request, tmp_path):
    make_shards(tmp_path, COUNTS)
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("web").url


def write(path, document):
    Path(path).write_text(json.dumps(document))
    return path


def split(names, counts):
    return {"name": "any", "num_samples": sum(counts), "filenames": names, "shard_lengths": counts}


def read(url):
    loader = WebLoader(url, fields="cls", batch_size=1)
    return len(loader), labels(loader)


@pytest.mark.parametrize(
    "document",
    [
        {name: str(count) for name, count in PAIRS},
        {name: float(count) for name, count in PAIRS},
        {"wids_version": 1, "shardlist": [{"url": name, "nsamples": f" {count}"} for name, count in PAIRS]},
        {"shardlist": [{"url": name, "nsamples": count} for name, count in PAIRS]},
        [{"url": name, "nsamples": count} for name, count in PAIRS],
        [{"filename": name, "num_samples": count} for name, count in PAIRS],
        PAIRS,
        {"name": "timm", "splits": {"train": split(NAMES, COUNTS)}},
    ],
)
def test_counts_give_a_length(root, tmp_path, document):
    write(tmp_path / "m.json", document)
    assert read(f"{root}/m.json") == (7, list(range(7)))


@pytest.mark.parametrize("document", [NAMES, [NAMES[0], *PAIRS[1:]], {"splits": {"train": split(NAMES, [])}}])
def test_a_list_without_every_count_gives_the_shards_and_no_length(root, tmp_path, document):
    write(tmp_path / "m.json", document)
    loader = WebLoader(f"{root}/m.json", fields="cls", batch_size=1)
    assert labels(loader) == list(range(7))
    with pytest.raises(TypeError, match="webloader index"):
        len(loader)


def test_one_of_several_splits_must_be_named(root, tmp_path):
    write(tmp_path / "_info.json", {"splits": {"train": split(NAMES[:2], [3, 0]), "val": split(NAMES[2:], [4])}})
    assert read(f"{root}/_info.json#val") == (4, [3, 4, 5, 6])
    with pytest.raises(ShardError, match=r"several splits.*'train', 'val'.*_info.json#train"):
        read(f"{root}/_info.json")
    with pytest.raises(ShardError, match=r"no split 'test'.*'train', 'val'"):
        read(f"{root}/_info.json#test")
    write(tmp_path / "m.json", PAIRS)
    with pytest.raises(ShardError, match="Leave out #val"):
        read(f"{root}/m.json#val")


def test_img2datasets_statistics_count_the_successes(root, tmp_path):
    for name, count in PAIRS:
        stats = {"count": 10, "successes": count, "failed_to_download": 10 - count, "duration": 1.5, "status_dict": {}}
        write(tmp_path / name.replace(".tar", "_stats.json"), stats)
    assert read(f"{root}/shard-{{000..002}}_stats.json") == read(f"{tmp_path}/*_stats.json") == (7, list(range(7)))
    with pytest.raises(ShardError, match=r"00000_stats\.json"):
        read(write(tmp_path / "stats.json", stats))


@pytest.mark.parametrize(
    "text",
    [
        "[" * 100_000,
        '{"a":' * 100_000,
        '"a.tar"',
        '["cat", "dog"]',
        '[{"caption": "a cat"}]',
        '{"a.tar": null}',
        '{"a.tar": true}',
        '{"a.tar": 1.5}',
        '{"a.tar": "-1"}',
        '{"a.tar": 1e300}',
        '{"a.tar": NaN}',
        '{"a\\u0000.tar": 1}',
        '{"splits": {}}',
        '{"splits": {"train": {"num_examples": 5}}}',
        '{"splits": {"train": {"filenames": ["a.tar"], "shard_lengths": [1, 2]}}}',
    ],
    ids=lambda text: text[:20],
)
def test_other_json_is_refused(tmp_path, text):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(ShardError, match=r"m\.json: not a manifest"):
        WebLoader(tmp_path / "m.json")


def test_an_oversized_manifest_is_refused_by_its_size_or_as_it_inflates(tmp_path, monkeypatch):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(MAX_MANIFEST_SIZE + 1)
    with pytest.raises(ShardError, match="at most 268,435,456 bytes"):
        WebLoader(tmp_path / "huge.json")
    monkeypatch.setattr("webloader.sources.manifest.MAX_MANIFEST_SIZE", 10_000)
    (tmp_path / "bomb.json").write_bytes(gzip.compress(b" " * 20_000))
    with pytest.raises(ShardError, match="at most 10,000 bytes"):
        WebLoader(tmp_path / "bomb.json")


def test_a_signed_query_reaches_the_shards_of_the_same_origin(web, tmp_path):
    (tmp_path / "d").mkdir()
    expected = {
        "a.tar": f"{web.url}/d/a.tar?sig=S%2F",
        "../é #.tar": f"{web.url}/%C3%A9%20%23.tar?sig=S%2F",
        "own.tar?sig=2": f"{web.url}/d/own.tar?sig=2",
        f"{web.url}/b.tar": f"{web.url}/b.tar?sig=S%2F",
        "//localhost/c.tar": "http://localhost/c.tar",
        "http://127.0.0.1:1/c.tar": "http://127.0.0.1:1/c.tar",
    }
    write(tmp_path / "d/m.json", dict.fromkeys(expected, 1))
    assert find_shards(f"{web.url}/d/m.json?sig=S%2F", Access()).urls == list(expected.values())
    presigned = f"{web.url}/d/m.json?X-Amz-Credential=me&X-Amz-Signature=1"
    assert find_shards(presigned, Access()).urls[0] == f"{web.url}/d/a.tar"
