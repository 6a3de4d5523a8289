"""Tables and lists of shards, as people's programs save them."""

import csv
import gzip
import io
import json

import pytest
from helpers import described, labels, make_shards, run, script, write_tar

from webloader import ShardError, Source, WebLoader

CAPTIONS = {"007": 'a "big", red\ncar', "7": "caf\u00e9; 猫", "1e3": "", "x": "y" * 200_000}


@pytest.fixture
def shard(tmp_path):
    return write_tar(tmp_path / "a.tar", [(f"{key}.bin", b"") for key in CAPTIONS])


def saved(dialect, *, ending="\r\n", more=(), **options):
    rows = [["Key", "txt ", "cls", "lang", *more], *([key, text, 3, "en", *more] for key, text in CAPTIONS.items())]
    csv.writer(file := io.StringIO(), dialect, lineterminator=ending, **options).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("t.csv", saved("excel").encode("utf-8-sig")),
        ("t.CSV", (saved("unix", ending="\n") + "\n,,,\n").encode()),
        ("t.csv", saved("excel", more=["", ""]).encode()),
        ("t.tsv", saved("excel-tab").encode()),
        ("t.csv", saved("excel-tab").encode()),
        ("t.csv", saved("excel", delimiter=";").encode()),
        ("t.csv", saved("excel", delimiter="|").encode()),
        ("t.csv", ("sep=;\r\n" + saved("excel", delimiter=";")).encode()),
        ("t.csv", ("New captions,,,\r\n,,,\r\n# by hand, twice\r\n" + saved("excel")).encode()),
        ("t.csv", (saved("excel") + "\ufeff" + saved("excel").splitlines()[0]).encode()),
        ("t.csv", saved("unix").replace('","', '", "').encode()),
        ("t.tsv.gz", gzip.compress(saved("excel-tab").rstrip().encode())),
    ],
)
def test_a_spreadsheets_table_reads_like_a_clean_one(shard, tmp_path, name, stored):
    (tmp_path / name).write_bytes(stored)
    loader = WebLoader(Source(shard, join=tmp_path / name), fields="__key__ txt? cls lang")
    assert list(loader) == [(key, text or None, 3, "en") for key, text in CAPTIONS.items()]
    assert csv.field_size_limit() == 131_072


def test_a_cell_is_decoded_as_a_member_would_be(shard, tmp_path):
    (tmp_path / "t.csv").write_text('key,json,score\n007,"{""a"": 1}",0.5\n')
    loader = WebLoader(
        Source(shard, join=tmp_path / "t.csv", subset=None), fields="json? score?", decoders={"score": float}
    )
    assert next(iter(loader)) == ({"a": 1}, 0.5)


@pytest.mark.parametrize(
    ("name", "stored", "cause"),
    [
        ("t.tsv", "key\ttxt\n7\ta".encode("utf-16"), "UTF-16.*Save it as UTF-8"),
        ("t.csv", "key,txt\n7,caf\u00e9".encode("cp1252"), "line 2 is not UTF-8"),
        ("t.csv", b"key,txt\n7,a, b", "line 2: it has 3 cells"),
        ("t.csv", b'key,txt\n7,"a\n8,b', "unexpected end of data.*quotes"),
        ("t.tsv", b'key\ttxt\n7\t"a\n8\tb"\n9', "holds whole rows"),
        ("t.csv", b'key,txt\n7,"Open\n8,5 inch"', "holds whole rows"),
        ("t.csv", b'txt,key\n"Open,7\n5 inch",8', "holds whole rows"),
        ("t.csv", b"key,txt,\n7,a, b,", "line 2: .* no heading"),
        ("t.csv", b"Saved on May 4, 2024\nkey,txt\n7,a", "must be a header"),
        ("t.csv", b"key" + b",x" * 100_000, "over 100,000 columns"),
        ("t.csv", b"key,txt,TXT\n7,a,b", "would be one field"),
        ("t.csv", b"7,a\n8,b", "no key column"),
    ],
)
def test_an_ambiguous_table_gets_its_cause(shard, tmp_path, name, stored, cause):
    (tmp_path / name).write_bytes(stored)
    with pytest.raises(ShardError, match=cause):
        list(WebLoader(Source(shard, join=tmp_path / name)))


@pytest.mark.parametrize(("name", "count"), [("manifest.json", 4), ("one.JSON", 1)])
def test_json_lines_may_be_named_json(shard, tmp_path, name, count):
    rows = [json.dumps({"audio": f"{key}.wav", "text": key}) + "\n" for key in list(CAPTIONS)[::-1][:count]]
    (tmp_path / name).write_text("".join(rows), "utf-8-sig")
    loader = WebLoader(Source(shard, join=tmp_path / name, on=lambda row: row["audio"][:-4]), fields="text?")
    assert [text for (text,) in loader if text] == list(CAPTIONS)[-count:]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lists/data.list", "\ufeff# the shards\r\n../shard-000.tar \r\n\r\n{folder}/shard-001.tar"),
        ("lists/data.TXT", "shard-000.tar\nshard-001.tar\n"),  # from the working folder
        ("lists/sheet.txt", '"../shard-000.tar",,\r\n,,\r\n../shard-001.tar;\r\n'),
        ("lists/range.txt", "../shard-{000..001}.tar"),
        ("manifest.jsonl", '{"shard": "shard-000", "num_sequences": 3}\n{"shard": "shard-001", "num_sequences": 2}\n'),
        ("sizes.JSON", '{"shard-000.tar": 3, "shard-001.tar": 2}'),
    ],
)
def test_lists_of_shards(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path), make_shards(tmp_path, [3, 2], members=described), (tmp_path / "lists").mkdir()
    (tmp_path / name).write_text(text.replace("{folder}", str(tmp_path)), newline="")
    loader = WebLoader(name, fields="cls", batch_size=2)
    assert labels(loader) == list(range(5)) and (name.startswith("lists") or len(loader) == 3)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (b"pipe:cat a.tar", "Commands run only"),
        (b"shard-*.tar", "cannot hold patterns"),
        (b"cat\ndog", "not the name of a shard"),
        ("a.tar".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_list_that_names_no_shards_gets_its_cause(tmp_path, stored, cause):
    (tmp_path / "data.txt").write_bytes(stored)
    with pytest.raises(ShardError, match=cause):
        WebLoader(tmp_path / "data.txt")


@pytest.mark.parametrize(
    ("name", "stored", "texts"),
    [
        ("t.tsv", 'key\ttxt\n007\t"Wait," he said.\n7\t"Go"\n', ['"Wait," he said.', '"Go"']),  # never quoted
        ("t.csv", ',key,txt\n0,007,"roses,\nviolets, blue"\n1,7, b\n', ["roses,\nviolets, blue", " b"]),  # by pandas
    ],
)
def test_quotes_and_spaces_that_are_text_are_kept(shard, tmp_path, name, stored, texts):
    (tmp_path / name).write_text(stored)
    assert [text for (text,) in WebLoader(Source(shard, join=tmp_path / name), fields="txt?")][:2] == texts


@pytest.mark.parametrize("name", ["t.csv.gz", "t.jsonl.gz"])
def test_an_endless_line_is_refused_under_a_memory_cap(shard, tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(b"x" * (1 << 24), 1) * 500)
    code = f"""
        import resource
        from webloader import Source, WebLoader
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        list(WebLoader(Source({shard!r}, join={str(tmp_path / name)!r})))
    """
    assert "a line of over 67,108,864 bytes" in run(*script(tmp_path, code), check=False).stderr
