"""What Parquet and JSON Lines have in common as shards. The property tests draw on both too."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import command, facts
from helpers import by_tarfile, make_shards, record, stream, write_rows, write_tar

from webloader import (
    Blocks,
    CenterCrop,
    LoaderError,
    MultiWebLoader,
    Pack,
    SampleError,
    ShardDataset,
    Source,
    StateError,
    WebLoader,
)

SHUFFLES = 0, 20, True, Blocks(16, 1), "all"


@pytest.fixture(params=[".parquet", ".jsonl", ".jsonl.gz"])
def suffix(request):
    return request.param


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(numbers):
    return [{"n": n, "Text": f"row {n}", "note": "odd" if n % 2 else None} for n in numbers]


@pytest.fixture
def files(suffix):
    return [write_rows(f"d/{name}{suffix}", rows(own), 6) for name, own in [("a", range(40)), ("b", range(40, 63))]]


def numbers(loader):
    return [n for n, *_ in loader]


def test_a_row_is_a_sample_and_a_null_is_absent(files, suffix):
    samples = list(WebLoader("d"))
    assert samples[41] == {
        "__key__": f"b{suffix}/1",
        "__url__": f"d/b{suffix}",
        "n": 41,
        "text": "row 41",
        "note": "odd",
    }
    assert [list(sample)[2:] for sample in samples[:2]] == [["n", "text"], ["n", "text", "note"]]
    with MultiWebLoader("d/*", fields="n TEXT note?", batch_size=2, processes=1) as loader:
        n, texts, notes = next(iter(loader))
    assert (n.dtype, n.tolist(), texts, notes) == (np.int64, [0, 1], ["row 0", "row 1"], [None, "odd"])


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_more_ranks_than_files_get_each_row_once(files, shuffle):
    ranks = [WebLoader(files, fields="n", shuffle=shuffle, rank=r, world_size=5, uneven="allow") for r in range(5)]
    found = [numbers(rank) for rank in ranks]
    assert sorted(n for own in found for n in own) == list(range(63)) and min(map(len, found)) >= 9


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_workers_give_the_same_and_every_state_resumes(files, shuffle):
    options = {"fields": "n text __key__", "shuffle": shuffle, "batch_size": 8}
    steps, states = record(WebLoader(files, **options))
    with MultiWebLoader(files, processes=2, **options) as loader:
        assert record(loader)[0] == steps
    for number, state in enumerate(states[:-1], 1):
        (loader := WebLoader(files, **options)).load_state_dict(state)
        assert record(loader)[0] == steps[number:]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_server_gives_what_the_disk_gives_and_the_cache_stands_in_for_it(files, web, shuffle, ranges):
    facts("index", *files, "-o", "d/all.json", "--offsets")
    options, web.ranges = {"fields": "n text __key__", "shuffle": shuffle, "batch_size": 8}, ranges
    expected = stream(WebLoader(files, **options))
    assert stream(WebLoader(f"{web.url}/d/all.json", **options)) == expected
    assert stream(WebLoader(f"{web.url}/d/all.json", cache_dir="cache", **options)) == expected
    (again := WebLoader(f"{web.url}/d/all.json", cache_dir="cache", **options)).set_epoch(0)
    assert stream(again) == expected and again.stats().cache_hits


def test_a_command_may_give_them(files):
    assert numbers(WebLoader([f"pipe:cat {file}" for file in files], fields="n")) == list(range(63))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_column_may_give_the_keys(files, shuffle):
    Path("t.csv").write_text("key,caption\nrow 3,three\nrow 50,fifty\n")
    source = Source(files, key_column="text", join="t.csv")
    found = {key: (n, caption) for key, n, caption in WebLoader(source, fields="__key__ n caption?", shuffle=shuffle)}
    assert found == {f"row {n}": (n, {3: "three", 50: "fifty"}.get(n)) for n in range(63)}
    with pytest.raises(LoaderError, match="key column 'id'"):
        list(WebLoader(Source(files, key_column="id"), shuffle=shuffle))
    loader = WebLoader(Source(files, key_column="note"), fields="n", errors="skip", max_errors=None, shuffle=shuffle)
    assert sorted(numbers(loader)) == list(range(1, 63, 2)) and len(loader.stats().skipped) == 32


def test_a_dataset_finds_rows_by_number_and_by_key(files, suffix):
    dataset = ShardDataset("d", fields="n text")
    assert (len(dataset), dataset[50], dataset[3], dataset[f"b{suffix}/2"]) == (
        63,
        (50, "row 50"),
        (3, "row 3"),
        (42, "row 42"),
    )
    assert ShardDataset("d", fields="n", key_column="text")["row 9"] == (9,)


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_partner_shards_join_by_the_rows_keys(files, suffix, shuffle):
    partners = [
        write_tar("a.tar", [(f"a{suffix}/{n}.cls", b"%d" % -n) for n in range(40)]),
        write_tar("b.tar", [(f"b{suffix}/{n}.cls", b"%d" % (-40 - n)) for n in (1, 22)]),
    ]
    found = dict(WebLoader(Source(files, join=partners), fields="n cls?", shuffle=shuffle).__iter__())
    assert found == {n: -n if n < 40 or n in (41, 62) else None for n in range(63)}


def test_a_missing_column_is_named_with_those_that_there_are(files):
    with pytest.raises(SampleError, match=r"no field 'txt' \(it has 'n', 'text'\)"):
        list(WebLoader(files, fields="txt"))
    with pytest.raises(LoaderError, match="entry for 'txet'"):
        list(WebLoader(files, transforms={"txet": len}))
    assert next(iter(WebLoader(files, transforms={"text": len})))["text"] == 5


def test_columns_may_differ_between_files(suffix):
    files = [write_rows(f"a{suffix}", [{"n": 1, "x": 0.5}]), write_rows(f"b{suffix}", [{"y": "z", "n": 2}])]
    ((n, x, y),) = WebLoader(files, fields="n x? y?", batch_size=2)
    assert (n.tolist(), x, y) == ([1, 2], [0.5, None], [None, "z"])


def test_text_goes_to_a_decoder_that_names_its_column_and_a_class_is_a_number(suffix):
    file = write_rows(f"a{suffix}", [{"meta": '{"a": 1}', "cls": 3.0, "id": "007", "json": "[1]"}])
    assert list(WebLoader(file, fields="meta cls id json", decoders={"meta": "json"})) == [({"a": 1}, 3, "007", "[1]")]
    assert type(next(iter(WebLoader(file)))["cls"]) is int


def test_lists_of_tokens_are_packed(suffix):
    file = write_rows(f"a{suffix}", [{"ids": list(range(n, n + 3))} for n in range(0, 12, 3)])
    assert [batch[0].tolist() for batch in WebLoader(file, fields="ids", batching=Pack(6), batch_size=2)] == [
        np.arange(12).reshape(2, 6).tolist()
    ]


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_cell_over_the_limit_is_one_bad_sample(suffix, shuffle):
    file = write_rows(f"a{suffix}", [{"n": n, "text": "x" * (600_000 if n == 2 else 9)} for n in range(5)])
    options = {"fields": "n text", "max_member_size": 1000, "shuffle": shuffle}
    with pytest.raises(SampleError, match=f"a{suffix}/2.*max_member_size=1,000"):
        list(WebLoader(file, **options))
    assert sorted(numbers(WebLoader(file, errors="skip", **options))) == [0, 1, 3, 4]


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_cut_file_is_reported(files, shuffle):
    Path(files[1]).write_bytes(Path(files[1]).read_bytes()[:-15])
    with pytest.raises(LoaderError, match=files[1]):
        list(WebLoader(files, shuffle=shuffle))
    loader = WebLoader(files, fields="n", shuffle=shuffle, errors="skip")
    assert set(numbers(loader)) >= set(range(40)) and [error.url for error in loader.stats().skipped] == [files[1]]


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_state_is_refused_by_a_file_with_other_rows(suffix, shuffle):
    def loader(numbers):
        return WebLoader(write_rows(f"a{suffix}", [{"n": n} for n in numbers], 6), shuffle=shuffle, batch_size=5)

    state, other = record(loader(range(10, 90)))[1][9], loader(range(89, 9, -1))
    with pytest.raises(StateError):
        other.load_state_dict(state)
        list(other)


def test_a_source_has_one_format_and_a_mix_has_all(files, suffix):
    tars = make_shards("d", [4])
    assert len(list(WebLoader("d"))) == 4  # beside tars, they only describe those
    with pytest.raises(ValueError, match="one format"):
        WebLoader("d/*")
    with pytest.raises(ValueError, match="key_column is for"):
        WebLoader(Source(tars, key_column="id"))
    mix = WebLoader({"rows": files, "tars": tars}, fields="n;cls __source__", shuffle=True, batch_size=100)
    ((found, sources),) = mix
    assert sorted(zip(sources, found.tolist(), strict=True)) == [
        *(("rows", n) for n in range(63)),
        *(("tars", n) for n in range(4)),
    ]


def test_the_commands_take_them(files, suffix):
    exec(facts("info", "d")["code"], names := {})
    with names["loader"] as loader:
        ((texts, _, n),) = loader
    assert sorted(texts) == sorted(f"row {n}" for n in n.tolist()) and len(n) == 63
    assert facts("check", "d", "--processes", 0) == {"samples": 63, "errors": []}
    assert facts("index", "d", "-o", "all.json")["samples"] == 63 == len(WebLoader("all.json"))
    assert facts("bench", "d", "--processes", 0, "--seconds", 0.05)["runs"][0]["samples_per_second"] > 0
    found = {sample["__key__"]: sample for sample in by_tarfile(*facts("repack", "d", "out/%d.tar")["shards"])}
    assert len(found) == 63 and list(found[f"b{suffix}/1"].items())[2:] == [
        ("n.cls", b"41"),
        ("note.txt", b"odd"),
        ("text", b"row 41"),
    ]
    assert sorted(path.name for path in Path().iterdir()) == ["all.json", "d", "out"]
    Path(files[0]).write_bytes(Path(files[0]).read_bytes()[:-15])
    status, out, _ = command("check", "d", "--processes", 0, "--json")
    assert (status, [error["url"] for error in json.loads(out)["errors"]]) == (1, [files[0]])


def test_a_split_does_not_depend_on_the_pattern(suffix):
    for language, first in ("en", 0), ("de", 100):
        write_rows(f"d/{language}/0{suffix}", rows(range(first, first + 100)))
    held_out = numbers(WebLoader(Source("d/en", subset=(0, 0.2)), fields="n"))
    trained = numbers(WebLoader(Source("d/*/*", subset=(0.2, 1)), fields="n"))
    assert held_out and sorted(n for n in held_out + trained if n < 100) == list(range(100))


def test_a_mistake_says_what_to_write(files):
    with pytest.raises(SampleError, match=r"Is 'text' meant\?"):
        list(WebLoader(files, fields="texts"))
    with pytest.raises(SampleError, match="null counts as absent"):
        list(WebLoader(files, fields="note"))
    Path("t.csv").write_text("n,caption\n3,three\n")
    for fields in "caption", "caption?":
        with pytest.raises(LoaderError, match="key_column"):
            list(WebLoader(Source(files, join="t.csv", on="n"), fields=fields))
    with pytest.raises(TypeError, match=r"as in CenterCrop\(\.\.\.\)"):
        WebLoader(files, transforms=CenterCrop)
