"""Tables and parallel shards that are joined to a source."""

import gzip
import json
import sys
import tracemalloc
from itertools import islice

import pytest
from helpers import described, encoded, labels, make_shards, noise, stream, write_tar
from resuming import check_resume

from webloader import Budget, LoaderError, MultiWebLoader, SampleError, ShardError, Source, StateError, WebLoader
from webloader.sources.table_join import Keys

SIZES = [30, 20, 10]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("joined"), SIZES, members=described)


def write_table(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\r\n" for row in rows), "utf-8-sig")
    else:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=7)
    return path


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
@pytest.mark.parametrize("shuffle", [0, "all"])
def test_a_tables_columns_add_and_replace_fields(shards, tmp_path, name, shuffle):
    rows = [{"key": f"{n:05d}", "Day": "2020-01-01", "json": {"new": n} if n % 4 else None} for n in range(98, 0, -2)]
    source = Source(shards, join=write_table(tmp_path / name, rows), select=lambda s: s["cls"] < 4 or "day" in s)
    found = sorted(MultiWebLoader(source, fields="cls day? json", shuffle=shuffle, processes=1), key=lambda row: row[0])
    expected = [n for n in range(60) if n < 4 or n % 2 == 0]
    assert [(n, day) for n, day, _ in found] == [(n, None if n % 2 or not n else "2020-01-01") for n in expected]
    assert [value.get("new") for _, _, value in found] == [n if n % 4 == 2 else None for n in expected]


def test_a_key_may_come_from_a_function_and_bytes_are_decoded_as_members(shards, tmp_path):
    table = write_table(tmp_path / "t.parquet", [{"path": "x/00001.wav", "png": encoded(noise(2, 3))}])
    source = Source(shards, join=table, on=lambda row: row["path"][2:7], select=lambda s: "png" in s)
    assert stream(WebLoader(source, fields="cls png", decode="gray8")) == stream([(1, noise(2, 3))])


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"key": "7"}, {"key": "8"}, {"key": "7"}], "key '7' is repeated"),
        ([{"id": "7"}], r"no key column 'key', only \['id'\]"),
        ([{"key": "7"}, {"key": None}], "a row's key is None"),
        ([{"key": "7", "Txt": "a", "txt": "b"}], r"\['Txt', 'txt'\] would be one field"),
    ],
)
def test_a_faulty_table_is_named_even_when_skipping(shards, tmp_path, rows, words):
    with pytest.raises(ShardError, match=rf"t\.jsonl: .*{words}"):
        list(WebLoader(Source(shards, join=write_table(tmp_path / "t.jsonl", rows)), errors="skip"))


def test_json_lines_keep_their_values_in_any_number_of_files(shards, tmp_path):
    values = [2**63 + 1, 1, 2.0, {"day": "2021-03-04"}, {"other": ["cat", 1]}, float("inf"), "\ud83d", "x" * (1 << 21)]
    lines = [json.dumps({"key": f"{n:05d}", "value": value}) for n, value in enumerate(values)]
    (tmp_path / "0.ndjson").write_text("\n\n".join(lines[::2]))
    (tmp_path / "1.jsonl.gz").write_bytes(gzip.compress("\r".join(lines[1::2]).encode()))
    tables = [tmp_path / "0.ndjson", write_table(tmp_path / "none.jsonl", []), tmp_path / "1.jsonl.gz"]
    found = [value for (value,) in islice(WebLoader(Source(shards, join=tables), fields="value?"), len(values))]
    assert list(map(repr, found)) == list(map(repr, values))


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (b'{"key": "1"}\n\n{"key": "2",}', "line 3 is no JSON object .*column 1[23]"),
        (b'[{"key": "1"}]', r"line 1 is no JSON object \(it is a list"),
        ('{"key": "1"}'.encode("utf-16"), "line 1 .*Save it as UTF-8"),
    ],
)
def test_a_line_that_is_no_object_is_named(shards, tmp_path, stored, words):
    (tmp_path / "t.jsonl").write_bytes(stored)
    with pytest.raises(ShardError, match=words):
        list(WebLoader(Source(shards, join=tmp_path / "t.jsonl")))


@pytest.mark.parametrize("name", ["t.npy", "t.xlsx", "t.json"])
def test_another_kind_of_table_gets_the_list_of_those_that_are_read(shards, tmp_path, name):
    (tmp_path / name).write_text('[{"key": "1"}, {"key": "2"}]')
    with pytest.raises((ValueError, ShardError), match=r"\.parquet, \.jsonl"):
        WebLoader(Source(shards, join=tmp_path / name))


@pytest.mark.parametrize("epochs", [1, None])
def test_a_table_that_matches_no_key_shows_both_kinds(shards, tmp_path, epochs):
    source = Source(
        shards, join=write_table(tmp_path / "t.jsonl", [{"key": f"x{n}", "json": "new"} for n in range(60)])
    )
    with pytest.raises(LoaderError, match=r"keys are like '000\d\d', and its keys are like \['x0', 'x1'\]"):
        list(WebLoader(source, 20, epochs=epochs, fields="json", batch_size=60))
    with pytest.raises(LoaderError, match=r"If join should add it|keys are like"):
        list(WebLoader(source, fields="caption"))


def test_a_column_is_found_in_any_case(shards, tmp_path):
    table = write_table(tmp_path / "t.jsonl", [{"key": f"{n:05d}", "NSFW": n > 2} for n in range(60)])
    source = Source(shards, join=table, select=lambda s: "Nsfw" in s and not s.get("NSFW"))
    assert labels(WebLoader(source, fields="cls", batch_size=4)) == [0, 1, 2]
    with pytest.raises(SampleError, match=r"KeyError: 'safe'\. The sample's members are .*'nsfw'"):
        list(WebLoader(Source(shards, join=table, select=lambda s: s["safe"])))


@pytest.mark.parametrize(
    "options", [{"shuffle": 50, "batch_size": 4}, {"shuffle": "all", "batching": Budget(4, lambda s: 1)}]
)
def test_a_resume_is_refused_if_select_now_keeps_other_samples(shards, tmp_path, options):
    def loader(bad, state=None):
        table = write_table(tmp_path / "t.jsonl", [{"key": f"{n:05d}", "ok": int(n != bad)} for n in range(60)])
        made = WebLoader(Source(shards, join=table, select=lambda s: s["ok"]), fields="cls", **options)
        state and made.load_state_dict(state)
        return made

    seen = labels(islice(first := loader(7), 3))
    assert sorted(seen + labels(loader(7, first.state_dict()))) == [n for n in range(60) if n != 7]
    with pytest.raises(StateError, match="select or expand does not give"):
        list(loader(seen[0], first.state_dict()))


def test_any_consumed_sample_that_select_now_rejects_is_noticed_also_as_the_mix_changes(shards):
    def loader(bad, *others):
        sources = {"a": Source(shards, select=lambda s: s["cls"] != bad), **dict.fromkeys(others, shards[2])}
        return WebLoader(sources, fields="cls", shuffle="all", batching=Budget(4, lambda s: 1))

    seen = labels(islice(first := loader(None), 12))
    for bad in seen:
        (resumed := loader(bad, "b")).load_state_dict(first.state_dict())
        with pytest.raises(StateError, match="select or expand does not give"):
            list(resumed)


def test_a_table_without_pyarrow_names_the_extra(shards, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(LoaderError, match="'parquet' extra"):
        WebLoader(Source(shards, join="t.parquet"))


def test_a_table_is_read_once_for_all_epochs(shards, tmp_path):
    table = write_table(tmp_path / "t.jsonl", [{"key": "00001", "text": "one"}])
    loader = MultiWebLoader(Source(shards, join=table), fields="text?", processes=1)
    first = list(loader)
    table.unlink()
    assert list(loader) == first and first[1] == ("one",)


def captions(ids):
    return [(f"{n:05d}.{field}", b"%d" % -n + b" " * 2000) for n in ids if n % 7 for field in ("id", "json")]


@pytest.mark.parametrize("shuffle", [0, 9, "all"])
def test_parallel_shards_add_and_replace_members(shards, tmp_path, shuffle):
    partners = make_shards(tmp_path, SIZES, ".tgz" if shuffle == 9 else ".tar", captions)
    source, options = Source(shards, join=partners), {"fields": "cls id? json", "shuffle": shuffle}
    found = [
        item for rank in range(2) for item in WebLoader(source, rank=rank, world_size=2, uneven="allow", **options)
    ]
    assert sorted((n, joined) for n, joined, _ in found) == [(n, -n if n % 7 else None) for n in range(60)]
    assert all(value == -n if n % 7 else value["n"] == n for n, _, value in found)
    check_resume(source, batch_size=8, **options)


@pytest.mark.parametrize("shuffle", [0, "all"])
def test_shards_that_do_not_line_up_are_named_with_the_key(shards, tmp_path, shuffle):
    partners = make_shards(tmp_path, [31, 19, 10], members=captions)
    with pytest.raises(ShardError, match=r"does not line up.*key '00030'") as caught:
        list(WebLoader(Source(shards, join=partners), shuffle=shuffle, errors="skip"))
    assert caught.value.url == partners[0]
    with pytest.raises(ValueError, match=r"join has 2 shards.*the source has 3"):
        WebLoader(Source(shards, join=partners[:2]))


def test_a_partner_in_another_order_is_refused_before_a_sample_lacks_its_members(shards, tmp_path):
    source = Source(shards[0], join=write_tar(tmp_path / "x.tar", captions(range(29, -1, -1))))
    with pytest.raises(ShardError, match="does not line up"):
        next(iter(WebLoader(source, fields="id?")))
    with pytest.raises(SampleError, match="no field 'txt'"):
        list(WebLoader(Source(shards[0], join=shards[0]), fields="txt"))


def test_a_key_does_not_join_the_row_of_its_beginning(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [(f"{key}.cls", b"0") for key in ("12", "123", "1")])
    (tmp_path / "rows.jsonl").write_text('{"key": "12", "txt": "twelve"}')
    loader = WebLoader(Source(shard, join=tmp_path / "rows.jsonl"), fields="txt?")
    assert list(loader) == [("twelve",), (None,), (None,)]


@pytest.mark.parametrize(
    ("key", "saved"), [("007", 7), ("007", "7.0"), ("a", "a "), ("Cat", "cat"), ("caf\u00e9", "cafe\u0301")]
)
def test_a_key_that_is_only_spelt_otherwise_is_shown(tmp_path, key, saved):
    shard = write_tar(tmp_path / "a.tar", [(f"{name}.txt", b"old") for name in ("one", key, "none")])
    table = write_table(tmp_path / "t.jsonl", [{"key": name, "txt": "new"} for name in ("one", saved)])
    loader = WebLoader(Source(shard, join=table), fields="txt")
    with pytest.raises(LoaderError) as caught:
        list(loader)
    assert f"{key!a} has no row" in str(caught.value) and ascii(str(saved)) in str(caught.value)


@pytest.mark.parametrize("shuffle", [0, 9, "all"])
def test_samples_without_a_partner_are_counted_also_if_select_leaves_them_out(shards, tmp_path, shuffle):
    source = Source(shards, join=make_shards(tmp_path, SIZES, members=captions), select=lambda s: "id" in s)
    loader = WebLoader(source, fields="id", shuffle=shuffle)
    assert (len(list(loader)), loader.stats().unmatched) == (51, 9)


def restarting(folder, field):
    """Twelve shards whose keys all start from 0. A member holds its shard's number."""
    folder.mkdir()
    for shard in range(12):
        write_tar(folder / f"{field}-{shard}.tar", [(f"{key}.{field}", b"%d" % shard) for key in range(2)])
    return str(folder)


def test_a_row_that_serves_two_shards_is_refused(tmp_path):
    table = write_table(tmp_path / "t.jsonl", [{"key": n, "txt": "new"} for n in range(2)])
    with pytest.raises(LoaderError, match=r"serves a sample of .* and one of another shard"):
        list(WebLoader(Source(restarting(tmp_path / "a", "cls"), join=table)))


def test_partners_are_paired_by_their_numbers_however_they_are_listed(tmp_path):
    ours, theirs = restarting(tmp_path / "v1", "cls"), restarting(tmp_path / "v2", "id")
    for urls, join in (f"{ours}/cls-{{0..11}}.tar", theirs), (ours, f"{theirs}/id-{{0..11}}.tar"):
        assert sorted(WebLoader(Source(urls, join=join), fields="cls id")) == [(n // 2, n // 2) for n in range(24)]


def test_a_label_that_was_saved_as_text_is_a_number(shards, tmp_path):
    rows = [{"key": "00000", "cls": "3", "id": "007"}, {"key": "00001", "cls": 4.0, "id": "x"}]
    loader = WebLoader(Source(shards, join=write_table(tmp_path / "t.jsonl", rows)), fields="cls id?", batch_size=3)
    classes, ids = next(iter(loader))
    assert (classes.tolist(), classes.dtype, ids) == ([3, 4, 2], "int64", ["007", "x", None])


def test_one_long_key_costs_only_its_own_bytes():
    def memory(keys):
        tracemalloc.start()
        kept = Keys(iter(keys), lambda: None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert kept.find([keys[-1], b"none"]) == [(0, len(keys) - 1)]
        return peak

    short = [b"%d" % n for n in range(10_000)]
    assert memory([*short, b"x" * 2000]) < memory(short) + 20_000
