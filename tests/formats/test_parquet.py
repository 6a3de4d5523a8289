"""Parquet as real tools write it, and what is particular to row groups."""

import datetime
import decimal
import io
import wave
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import facts
from helpers import encoded, labels, noise, picture, record, run, script, stream, write_rows, write_tar
from hypothesis import given, strategies as st
from PIL import Image

from webloader import Audio, Blocks, MultiWebLoader, RandomResizedCrop, SampleError, ShardError, WebLoader
from webloader.index.format import Index, Summary
from webloader.order.sequences import BandSequence


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(np.array(samples, "<i2").tobytes())
    return file.getvalue()


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(scope="module")
def by_datasets(tmp_path_factory):
    """Written in another process, since importing `datasets` changes how Arrow reads."""
    folder = tmp_path_factory.mktemp("datasets")
    for n in range(3):
        (folder / f"{n}.png").write_bytes(encoded(noise(8, 6, 3, seed=n)))
        (folder / f"{n}.wav").write_bytes(wav([n * 1024] * 80))
    code = f"""
        import datasets as d, pyarrow as pa
        def file(name, path=True):
            return {{"bytes": open(name, "rb").read(), "path": f"gone/{{name}}" if path else None}}
        rows = [
            dict(photo=file(f"{{n}}.png", n), views=[file("0.png"), file(f"{{n}}.png")], speech=file(f"{{n}}.wav", n),
                 label=n, ids=list(range(n)), box=dict(x=n, tags=["a"]), messages={CHAT}, grid=[[n, 1], [2, 3]],
                 tool=dict(n=[n, "x"]))
            for n in range(3)
        ]
        features = d.Features(
            photo=d.Image(), views=d.List(d.Image()), label=d.ClassLabel(names=["a", "b", "c"]),
            ids=d.List(d.Value("int32")), box=dict(x=d.Value("int64"), tags=d.List(d.Value("string"))),
            messages=d.List(dict(role=d.Value("string"), content=d.Value("string"))), grid=d.Array2D((2, 2), "int16"),
            tool=d.Json(),
        )
        features["speech"] = dict(bytes=d.Value("binary"), path=d.Value("string"))  # encoding Audio needs torchcodec
        d.Dataset.from_list(rows, features).cast_column("speech", d.Audio()).to_parquet("train.parquet")
    """
    run(*script(folder, code), cwd=folder, env={"HF_HOME": str(folder), "HF_HUB_OFFLINE": "1", "HOME": str(folder)})
    return folder / "train.parquet"


def test_what_datasets_writes(by_datasets):
    samples = list(WebLoader(by_datasets, decode="rgb8", decoders={"wav": Audio()}))
    for n, sample in enumerate(samples):
        assert np.array_equal(sample["photo"], noise(8, 6, 3, seed=n))
        assert np.array_equal(sample["views"], [noise(8, 6, 3), noise(8, 6, 3, seed=n)])
        assert sample["speech"].tolist() == [n / 32] * 80
        assert (sample["ids"].dtype, sample["ids"].tolist(), sample["ids"].flags.writeable) == (
            np.int32,
            list(range(n)),
            True,
        )
        assert (sample["grid"].dtype, sample["grid"].tolist()) == (np.int16, [[n, 1], [2, 3]])
        assert [sample[name] for name in ("label", "box", "messages", "tool")] == [
            n,
            {"x": n, "tags": ["a"]},
            CHAT,
            {"n": [n, "x"]},
        ]
    assert len(samples) == 3 and next(iter(WebLoader(by_datasets, decode=False)))["speech"] == wav([0] * 80)


def test_a_column_of_pictures_goes_channels_first_whatever_its_name(by_datasets):
    with MultiWebLoader(
        by_datasets, fields="photo label messages", batch_size=3, converters="torch", processes=1
    ) as loader:
        ((photos, classes, messages),) = loader
    assert (photos.shape, classes.tolist(), messages) == ((3, 3, 8, 6), [0, 1, 2], [CHAT] * 3)


def test_the_commands_see_the_files_in_its_columns(by_datasets):
    code = facts("info", by_datasets)["code"]
    exec(code, names := {})
    with names["loader"] as loader:
        ((photos, *_),) = loader
    assert "'speech': Audio(16_000)" in code and photos[0].shape == (3, 8, 6)
    assert facts("show", by_datasets, "-o", "sheet.png")["keys"] == [f"train.parquet/{n}" for n in range(3)]
    assert facts("check", by_datasets, "--processes", 0) == {"samples": 3, "errors": []}
    (shard,) = facts("repack", by_datasets, "%d.tar")["shards"]
    fields = "label.cls photo.png views.*.image messages.json"
    for n, photo, views, messages in WebLoader(shard, fields=fields, decode="rgb8"):
        assert np.array_equal(photo, noise(8, 6, 3, seed=n)) and np.array_equal(views[1], photo) and messages == CHAT


VALUES = {
    "text": ["a", None, "é" * 40],
    "kind": ["x", "y", "x"],
    "score": [0.5, -1.0, 2.0],
    "flag": [True, None, False],
    "day": [datetime.date(2020, 1, n) for n in (1, 2, 3)],
    "price": [decimal.Decimal("1.50"), None, decimal.Decimal("0.25")],
    "blob": [b"", b"\0\1", None],
    "words": [["a"], [], None],
    "ids": [[1, 2], None, []],
    "gaps": [[1.0, None], [2.0], [3.0]],
    "nested": [[[1], [2, 3]], [], [[4]]],
}


def by_pandas(table):
    frame = table.to_pandas(integer_object_nulls=True).astype({"kind": "category"})
    frame.to_parquet("a.parquet")


def by_polars(table):
    import polars

    polars.from_arrow(table).with_columns(polars.col("kind").cast(polars.Categorical)).write_parquet("a.parquet")


def by_duckdb(table):
    import duckdb

    duckdb.connect(config={"autoinstall_known_extensions": False}).from_arrow(table).write_parquet("a.parquet")


def with_empty_row_groups(table):
    with pq.ParquetWriter("a.parquet", table.schema, compression="zstd", data_page_version="2.0") as writer:
        for part in table[:0], table[:1], table[:0], table[1:], table[:0]:
            writer.write_table(part)


@pytest.mark.parametrize("shuffle", [0, True])
@pytest.mark.parametrize("write", [by_pandas, by_polars, by_duckdb, with_empty_row_groups])
def test_what_other_tools_write(write, shuffle):
    write(pa.table(VALUES))
    samples = sorted(WebLoader("a.parquet", shuffle=shuffle), key=lambda sample: sample["__key__"])
    assert [type(sample["ids"]) for sample in samples[::2]] == [np.ndarray] * 2
    plain = {
        name: [s[name].tolist() if hasattr(s.get(name), "tolist") else s.get(name) for s in samples] for name in VALUES
    }
    assert plain == VALUES


def test_vectors_of_a_fixed_length_make_a_batch():
    vectors = np.arange(12, dtype=np.float16).reshape(4, 3)
    file = write_rows("a.parquet", pa.table({"v": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 3)}), 3)
    ((found,),) = WebLoader(file, fields="v", batch_size=4)
    assert found.dtype == np.float16 and np.array_equal(found, vectors)


def test_photos_give_the_pixels_that_they_give_in_a_tar():
    photos = [encoded(picture(90, 120, n), "JPEG") for n in range(8)]
    file = write_rows("a.parquet", [{"photo": {"bytes": data, "path": None}} for data in photos])
    tar = write_tar("a.tar", [(f"{n}.jpg", data) for n, data in enumerate(photos)])
    options = {
        "fields": "jpg;photo",
        "transforms": RandomResizedCrop(32, flip=0.5),
        "batch_size": 4,
        "converters": "torch",
    }
    assert stream(WebLoader(file, **options)) == stream(WebLoader(tar, **options))
    assert list(WebLoader(file, fields="__key__", select=lambda sample: sample.shape("photo") == (90, 120)))


def test_a_path_in_place_of_a_file_is_never_followed():
    Image.new("RGB", (2, 2)).save("x.png")
    file = write_rows("a.parquet", [{"image": {"bytes": None, "path": "x.png"}}, {"image": {"bytes": b"", "path": ""}}])
    with pytest.raises(SampleError, match=r"a.parquet/0.*only the path 'x.png'"):
        list(WebLoader(file))


def heavy(count, group, **options):
    rows = [{"n": n, "blob": noise(2000, seed=n).tobytes()} for n in range(count)]
    return write_rows("a.parquet", rows, group, compression="none", use_dictionary=False, **options)


@pytest.mark.parametrize("shuffle", [0, True])
def test_only_the_wanted_columns_are_fetched_and_the_footer_gives_the_length(web, shuffle):
    size = Path(heavy(2000, 200)).stat().st_size
    loader = WebLoader(f"{web.url}/a.parquet", fields="n", batch_size=100, shuffle=shuffle)
    assert len(loader) == 20 and sorted(labels(loader)) == list(range(2000)) and sum(web.sent) < size / 20


@pytest.mark.parametrize("shuffle", [0, 100, Blocks(400)])
def test_a_rank_and_a_resume_fetch_little_more_than_their_rows(web, shuffle):
    size = Path(heavy(4000, 50)).stat().st_size
    options = {"fields": "blob n", "batch_size": 100, "shuffle": shuffle, "rank": 1, "world_size": 2}
    steps, states = record(WebLoader(f"{web.url}/a.parquet", **options))
    assert sum(web.sent) < 0.6 * size
    (loader := WebLoader(f"{web.url}/a.parquet", **options)).load_state_dict(states[16])
    web.sent.clear()
    assert record(loader)[0] == steps[17:] and sum(web.sent) < 0.2 * size


def test_dropped_connections_lose_nothing(web):
    expected = stream(WebLoader(heavy(3000, 1500), fields="blob n", batch_size=100))
    web.faults = iter([None, 100, "503", None, 5000, None, 70_001, "500", 100_000] * 3)
    assert stream(WebLoader(f"{web.url}/a.parquet", fields="blob n", batch_size=100)) == expected


@pytest.mark.filterwarnings("ignore:.*(weaker|read many times)")
@pytest.mark.parametrize("max_memory", [1 << 32, 1 << 19])
@pytest.mark.parametrize("shuffle", [0, 50, Blocks(60, 1), "all"])
@pytest.mark.parametrize("errors", ["skip", "replace"])
def test_a_damaged_page_loses_the_rest_of_its_row_group(shuffle, errors, max_memory):
    data = bytearray(Path(heavy(450, 150, write_page_checksum=True, write_batch_size=8, data_page_size=1)).read_bytes())
    data[data.index(noise(2000, seed=200).tobytes()) + 9] ^= 1
    Path("a.parquet").write_bytes(data)
    options = {"fields": "blob n", "batch_size": 32, "shuffle": shuffle, "max_memory": max_memory}
    with pytest.raises(ShardError, match=r"a.parquet.*rows \d+ to 299 cannot be read"):
        list(WebLoader("a.parquet", **options))
    loader = WebLoader("a.parquet", errors=errors, **options)
    found = {n for batch in loader for n in batch[1][: len(batch[1]) - loader.padding].tolist()}
    (error,) = loader.stats().skipped
    first = int(str(error).partition("rows ")[2].split()[0])
    assert 150 < first <= 200 and found == {*range(first), *range(300, 450)}
    steps, states = record(WebLoader("a.parquet", errors=errors, **options))
    for number in range(1, len(states), 3):
        (loader := WebLoader("a.parquet", errors=errors, **options)).load_state_dict(states[number - 1])
        assert record(loader)[0] == steps[number:]


@pytest.mark.parametrize(("group", "max_memory"), [(10, 1 << 32), (200, 1 << 32), (4000, 1 << 32), (500, 1 << 20)])
def test_sorted_rows_are_mixed_whatever_the_size_of_the_row_groups(group, max_memory):
    file = write_rows("a.parquet", [{"n": n} for n in range(4000)], group)
    found = labels(WebLoader(file, fields="n", batch_size=100, shuffle=Blocks(200, 1 << 14), max_memory=max_memory))
    assert sorted(found) == list(range(4000)) and len({n // 400 for n in found[:100]}) >= 6


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12).filter(any), st.integers(1, 5))
def test_a_band_has_each_row_once_and_goes_forward_in_each_row_group(groups, width):
    index = Index(["a"], [Summary(b"", 0, 0, sum(groups), 0, 0, "", False, row_groups=groups)])
    numbers, blocks = BandSequence(index, 1, ("x",), width).samples(0, 0, sum(groups))
    assert sorted(numbers) == list(range(sum(groups)))
    assert all((np.diff(numbers[blocks == block]) == 1).all() for block in set(blocks))


@pytest.mark.parametrize("shuffle", [0, 100])
def test_a_large_row_group_is_never_decoded_whole(tmp_path, shuffle):
    """Its values are all alike, so its footer says that it is tiny."""
    texts = pa.DictionaryArray.from_arrays(np.zeros(4000, np.int32), ["x" * 50_000])
    file = write_rows("a.parquet", pa.table({"text": texts}), store_schema=False)
    code = f"""
        import pyarrow, webloader
        loader = webloader.WebLoader({file!r}, fields="text", shuffle={shuffle}, max_memory=1 << 26)
        print(sum(1 for _ in loader), pyarrow.default_memory_pool().max_memory())
    """
    count, most = map(int, run(*script(tmp_path, code)).stdout.split())
    assert count == 4000 and most < 1 << 24


def test_arrow_is_needed_only_for_parquet(tmp_path):
    code = f"""
        import sys
        sys.modules["pyarrow"] = None
        import webloader
        print(list(webloader.WebLoader({write_rows("a.jsonl", [{"n": 1}])!r}, fields="n", shuffle=True)))
        webloader.WebLoader({write_rows("a.parquet", [{"n": 1}])!r})
    """
    result = run(*script(tmp_path, code), check=False)
    assert result.stdout == "[(1,)]\n" and "needs the 'parquet' extra" in result.stderr


def test_a_folder_has_parquet_under_its_other_suffixes_and_info_sees_late_nulls():
    for n, name in enumerate(["a.parquet", "b.pq", "c.parquet.gzip"]):
        pq.write_table(pa.table({"n": [n], "x": pa.array([n - 2 or None], pa.int8()), "right?": [1]}), name)
    assert list(WebLoader(".", fields="n")) == [(0,), (1,), (2,)]
    assert "fields='n x?'" in facts("info", ".", "--samples", 1)["code"]
