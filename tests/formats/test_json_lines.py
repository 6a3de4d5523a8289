"""JSON Lines as people save them, and what else is called .jsonl."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import pytest
from helpers import make_shards, record, write_rows
from hypothesis import given, strategies as st

from webloader import Budget, SampleError, ShardError, WebLoader
from webloader.formats import json_lines
from webloader.storage.compression import zstd
from webloader.storage.files import ChunkBuffer

CLEAN = '{"n": 0, "text": "é\u2028"}\n{"n": 1, "text": "b"}\n{"n": 2, "text": ""}\n'.encode()
EXPECTED = [(0, "é\u2028"), (1, "b"), (2, "")]
BOM = b"\xef\xbb\xbf"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("shuffle", [0, "all"])
@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("a.jsonl", BOM + CLEAN),
        ("a.JSONL", CLEAN.replace(b"\n", b"\r\n")),
        ("a.ndjson", BOM + b"\r\n" + CLEAN.replace(b"\n", b"\n\n \t \r\n")),
        ("a.jsonl", CLEAN.strip()),
        ("a.jsonl", CLEAN.replace(b"\n{", b"\n" + BOM + b"{")),
        ("a.json.gz", b"".join(map(gzip.compress, CLEAN.splitlines(keepends=True)))),
        ("a.jsonl.zst", zstd.compress(CLEAN)),
        ("a.jsonl.xz", lzma.compress(CLEAN)),
        ("a.jsonl.bz2", bz2.compress(CLEAN)),
    ],
)
def test_the_ways_of_saving_read_alike(name, stored, shuffle):
    Path(name).write_bytes(stored)
    found = sorted(WebLoader(name, fields="n text __key__", shuffle=shuffle))
    assert found == [(n, text, f"{name}/{n}") for n, text in EXPECTED]


@pytest.mark.parametrize("shuffle", [0, True])
@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (json.dumps([{"n": 1}, {"n": 2}]).encode(), "JSON array"),
        (json.dumps({"n": 1}, indent=1).encode(), "several lines"),
    ],
)
def test_other_json_is_refused_as_a_whole(stored, words, shuffle):
    Path("a.json.gz").write_bytes(gzip.compress(stored))
    with pytest.raises(ShardError, match=words):
        list(WebLoader("a.json.gz", shuffle=shuffle))


def test_lines_in_a_file_named_json_are_pointed_out():
    Path("a.json").write_bytes(CLEAN)
    with pytest.raises(ShardError, match=r"call it \.jsonl"):
        WebLoader("a.json")


@pytest.mark.parametrize("line", [b'{"n": ', b"[1]", b'{"n": "\xff"}', b'{"n": 1, "N": 2}', b'{"n":' * 100_000])
@pytest.mark.parametrize(
    "options",
    [
        {"fields": "n"},
        {"fields": "n? __key__"},
        {},
        {"select": lambda s: "n" in s},
        {"batching": Budget(99, lambda s: s.size("n"))},
    ],
)
def test_a_bad_line_is_a_bad_sample_with_its_row(line, options):
    Path("a.jsonl").write_bytes(CLEAN + line + b"\n" + CLEAN)
    with pytest.raises(SampleError, match=r"key 'a.jsonl/3'.*(no JSON object|one field)"):
        list(WebLoader("a.jsonl", **options))
    list(loader := WebLoader("a.jsonl", errors="skip", **options))
    assert loader.stats().samples == 6 and [error.key for error in loader.stats().skipped] == ["a.jsonl/3"]


def test_a_line_without_end_is_refused_before_it_is_read():
    with pytest.raises(SampleError, match="max_member_size"):
        list(WebLoader("pipe:yes a.jsonl | tr -d '\\n'; : a.jsonl", max_member_size=1 << 20))


def test_rows_with_urls_are_data_and_nothing_is_fetched(web):
    file = write_rows("c4.jsonl", [{"url": f"{web.url}/a.tar", "text": "x", "count": 3}])
    assert list(WebLoader(file, fields="text")) == [("x",)]
    file = write_rows("links.jsonl", [{"url": f"{web.url}/page", "name": "bob", "count": 3}])
    assert len(list(WebLoader(file))) == 1 and not web.requests


@pytest.mark.parametrize(
    "entry", [{"shard": "shard-000", "num_sequences": 4}, {"url": "shard-000.tar"}, "shard-000.tar"]
)
def test_a_list_of_shards_stays_a_manifest(entry, web):
    make_shards(".", [4])
    write_rows("m.jsonl", [entry])
    for url in "m.jsonl", f"{web.url}/m.jsonl":
        assert list(WebLoader(url, fields="cls")) == [(0,), (1,), (2,), (3,)]


def test_a_resume_enters_a_plain_file_where_it_stopped(web):
    size = Path(write_rows("a.jsonl", [{"n": n, "text": "x" * 1000} for n in range(5000)])).stat().st_size
    steps, states = record(WebLoader(f"{web.url}/a.jsonl", fields="n", batch_size=100))
    (loader := WebLoader(f"{web.url}/a.jsonl", fields="n", batch_size=100)).load_state_dict(states[44])
    web.sent.clear()
    assert record(loader)[0] == steps[45:] and sum(web.sent) < size / 5


def test_a_function_may_change_what_it_is_given():
    def marked(samples):
        for sample in samples:
            sample["tags"].append("seen")
            yield sample

    file = write_rows("a.jsonl", [{"tags": []}] * 40)
    assert list(WebLoader(file, fields="tags", pipeline=marked)) == [(["seen"],)] * 40


@given(st.lists(st.sampled_from([b"{", b"xy", b"\n", b" ", b"\r\n", b"z" * 9]), max_size=30), st.integers(1, 7))
def test_lines_are_found_wherever_the_chunks_end(parts, step):
    data = b"{}\n" + b" " * 70 + b"{}\n" + b"".join(parts)
    chunks = (data[at : at + step] for at in range(0, len(data), step))
    runs = json_lines.LineWalker("x", ChunkBuffer(chunks, 0), json_lines.Selection(None, 0), int).lines(0, 99)
    found = [own for run in runs for own in zip(run.offsets, run.sizes, run.data, strict=True)]
    assert [line for _, _, line in found] == [line for line in data.splitlines(keepends=True) if line.strip()]
    assert all(data[offset : offset + size] == line for offset, size, line in found)


def test_the_rows_before_a_cut_do_not_count_as_lost():
    data = Path(write_rows("a.jsonl.gz", [{"n": n} for n in range(1000)])).read_bytes()
    Path("a.jsonl.gz").write_bytes(data[: len(data) // 2])
    assert len(list(WebLoader("a.jsonl.gz", shuffle=True, errors="skip"))) > 300


@pytest.mark.parametrize(("folder", "suffix"), [("data", "json"), ("data[1]", "JSON")])
def test_a_folder_may_have_descriptions_beside_its_shards_but_no_shard_is_left_out(folder, suffix):
    Path(folder).mkdir()
    Path(folder, "a.jsonl").write_bytes(CLEAN)
    Path(folder, "dataset_info.json").write_text(json.dumps({"splits": [{"n": 1}, {"n": 2}]}, indent=0))
    Path(folder, f"b1.{suffix}").touch()
    assert list(WebLoader(folder, fields="n text")) == EXPECTED
    Path(folder, f"b0.{suffix}").write_bytes(CLEAN.replace(b"\n", b"\r\n"))
    with pytest.raises(ShardError, match=r"b0\..*Call it \.jsonl"):
        WebLoader(folder, fields="n text")
    assert list(WebLoader(f"{folder}/*.jsonl", fields="n text")) == EXPECTED


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_column_may_be_named_with_a_question_mark_or_a_semicolon(name):
    write_rows(name, [{"right?": 1, "a;b": 2, "a": 3}, {"right?": None, "a;b": 4, "a": 5}])
    assert list(WebLoader(name, fields="right? a;b")) == [(1, 2), (None, 4)]
