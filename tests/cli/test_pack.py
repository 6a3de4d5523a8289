"""`webloader pack`, on folders and class lists as people have them."""

import json
import os
import unicodedata
import zipfile
from pathlib import Path

import pytest
from commands import command, facts, folder, refusal
from helpers import by_tarfile

from webloader import Source, WebLoader


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def packed(report):
    return [{f: v.decode() for f, v in s.items() if not f.startswith("__")} for s in by_tarfile(*report["shards"])]


def test_pack_makes_shuffled_shards_of_classes_with_their_bytes_unchanged():
    odd = ["a b.JPG", "take 2.0.jpeg", "take 2_0.jpg", "x.jpg", "x.png", "deep/er.jpg"]
    names = [f"{kind}/{name}" for kind in ("cat", "St. Bernard") for name in [*odd, *(f"{n}.jpg" for n in range(20))]]
    folder([*names, "README.md", "cat/.DS_Store", "cat/._x.jpg", "cat/NOTES"])
    report = facts("pack", "in", "out/train-%03d.tar", "--maxcount", 20)
    found = [(sample.get("jpg") or sample["png"], sample["cls"]) for sample in packed(report)]
    assert found != sorted(found) == sorted((name, "1" if name.startswith("cat") else "0") for name in names)
    assert report["shards"] == [f"out/train-00{n}.tar" for n in range(3)]
    assert report["left_out"] == ["README.md", "cat/NOTES"]
    assert Path("out/train.classes.txt").read_text() == "St. Bernard\ncat\n"
    os.rename("out", "moved")
    loader = WebLoader("moved/train.json", fields="jpg;png cls", decode=False)
    assert len(loader) == len(list(loader)) == 52


@pytest.mark.parametrize(
    "samples",
    [
        [{"jpg": "my cat.v1.JPG", "txt": "my cat.v1.txt"}, {"jpg": "my cat.v2.jpg", "txt": "my cat.v2.TXT"}],
        [{"jpg": f"{n}.jpg", "mask.png": f"{n}.mask.png"} for n in range(3)],
        [{"jpg": f"{kind}.{n}.jpg"} for kind in ("cat", "dog") for n in range(2)],
    ],
)
def test_pack_joins_files_that_share_a_stem(samples):
    folder(name for sample in samples for name in sample.values())
    assert sorted(packed(facts("pack", "in", "%d.tar")), key=lambda sample: sample["jpg"]) == samples


def test_pack_numbers_classes_as_a_given_list_does():
    folder(["dog/0.jpg"])
    Path("classes.txt").write_text("cat\r\ndog\r\n", "utf-8-sig")
    assert packed(facts("pack", "in", "a-%d.tar", "--classes", "classes.txt")) == [{"cls": "1", "jpg": "dog/0.jpg"}]
    assert packed(facts("pack", "in", "b-%d.tar", "--no-classes")) == [{"jpg": "dog/0.jpg"}]


def test_pack_overwrites_nothing_unasked_and_leaves_no_stale_shard():
    folder(f"{n}.txt" for n in range(6))
    facts("pack", "in", "out-%d.tar", "--maxcount", 2)
    os.remove("out-0.tar"), os.remove("out.json")
    before = Path("out-1.tar").read_bytes()
    assert "--overwrite" in refusal("pack", "in", "out-%d.tar")
    assert Path("out-1.tar").read_bytes() == before
    facts("pack", "in", "out-%d.tar", "--overwrite")
    assert sorted(os.listdir()) == ["in", "out-0.tar", "out.json"]


@pytest.mark.parametrize("count", [1, 2, 12])
@pytest.mark.parametrize("field", ["mask.png", "jpg.json", "txt"])
@pytest.mark.parametrize("odd", ["README.md", "notes.v2.csv", "last.jpg", "last.{}"])
def test_one_odd_file_splits_no_pair_and_is_reported(count, field, odd):
    samples = [{"jpg": f"{n}.jpg", field: f"{n}.{field}"} for n in range(count)]
    folder([odd := odd.format(field), *(name for sample in samples for name in sample.values())])
    report = facts("pack", "in", "%d.tar")
    found = packed(report)
    assert [sample for sample in samples if sample not in found] == []
    half = odd.startswith("last")
    assert (report["incomplete"], report["left_out"], len(found)) == ([odd] * half, [odd] * (not half), count + half)
    assert odd in command("pack", "in", "%d.tar", "--overwrite")[1]


@pytest.mark.parametrize(
    "samples",
    [
        [{"left.png": f"{n}.left.png", **({"right.png": f"{n}.right.png"} if n else {})} for n in range(4)],
        [{"jpg": f"{n:02}.jpg", **({"mask.png": f"{n:02}.mask.png"} if n < 2 else {})} for n in range(20)],
        [{"jpg": f"{stem}.jpg", "mask.png": f"{stem}.mask.png"} for stem in ("a", "b", "take 2.0")],
        [{"jpg": name} for name in ("a.edited.jpg", "a.jpg", "b.jpg")],
        [{"jpg": f"{n}.rf.{code}.jpg", "txt": f"{n}.rf.{code}.txt"} for n, code in ("1a", "1b", "2c")],
    ],
    ids=["a missing view", "rare masks", "a dotted stem", "a second version", "hashes"],
)
def test_a_suffix_is_a_field_only_if_it_goes_with_other_stems_too(samples):
    folder(name for sample in samples for name in sample.values())
    assert sorted(packed(facts("pack", "in", "%d.tar")), key=lambda sample: min(sample.values())) == samples


@pytest.mark.parametrize(
    ("kept", "side"),
    [
        (["images/0.JPEG", "images/1.JPEG"], ["boxes.txt"]),
        (["0.jpg", "0.txt", "1.avif"], ["README.md", "backup.zip"]),
        (["0.wav", "1.flac"], ["sources.csv"]),
        (["0.txt", "1.txt"], []),
    ],
    ids=["boxes", "captions", "sounds", "reviews"],
)
def test_a_classes_side_files_are_left_out_and_reported(kept, side):
    kept, side = ([f"{kind}/{name}" for kind in ("cat", "dog") for name in names] for names in (kept, side))
    folder(kept + side)
    report = facts("pack", "in", "%d.tar")
    assert sorted(name for sample in packed(report) for field, name in sample.items() if field != "cls") == kept
    assert report["left_out"] == side


def pack_with_list(text, encoding="utf-8"):
    folder([unicodedata.normalize("NFD", "café au lait/0.jpg"), "dog/0.jpg"])
    Path("list.txt").write_bytes(text.encode(encoding))
    return "pack", "in", "x-%d.tar", "--classes", "list.txt"


@pytest.mark.parametrize(
    "text",
    [
        "dog\ncafé au lait",
        "  dog \t\ncafé au lait\N{NO-BREAK SPACE}\n",
        "\n\ndog\r\r\ncafé au lait\n \n",
        '#in order\n"dog",\ncafé au lait,\n',
        "# Pets\ndog\ncafé au lait\n",
    ],
)
def test_a_class_list_as_people_type_it(text):
    report = facts(*pack_with_list(text))
    assert {sample["jpg"][:3]: sample["cls"] for sample in packed(report)} == {"dog": "0", "caf": "1"}
    assert Path("x.classes.txt").read_text().splitlines() == sorted(os.listdir("in"), reverse=True)


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("dog\ncafé au lait\ndog\n", "utf-8", "'dog' twice"),
        ("Class name\ndog\ncafé au lait\n", "utf-8", "heading 'Class name'"),
        ("Pets:\ndog\ncafé au lait\n", "utf-8", "heading 'Pets:'"),
        ("Dog\ncafé au lait\n", "utf-8", "nearest line is 'Dog'"),
        ("dog, café au lait\n", "utf-8", "one class name on each line"),
        ("dog\ncafé au lait\n", "utf-16", "UTF-8"),
        ("", "utf-8", "does not list"),
    ],
)
def test_a_class_list_that_cannot_be_trusted_is_refused_with_the_cause(text, encoding, cause):
    assert cause in refusal(*pack_with_list(text, encoding))


def test_a_listed_class_without_samples_keeps_its_number_and_is_warned_of():
    status, _, warning = command(*pack_with_list("ant\ndog\ncafé au lait\n"))
    assert status == 0 and "'ant' is class 0" in warning
    assert sorted(sample["cls"] for sample in by_tarfile("x-0.tar")) == [b"1", b"2"]


@pytest.mark.parametrize("arguments", [["in/dog"], ["in", "--no-classes"]])
def test_a_class_list_that_would_have_no_effect_is_refused(arguments):
    assert "a subfolder for each class" in refusal("pack", *arguments, *pack_with_list("dog\n")[2:])


@pytest.mark.parametrize(
    ("names", "flags", "words"),
    [
        (["train/cat/0.jpg", "Val/cat/0.jpg"], [], "look like splits"),
        (["images/0.jpg", "labels/0.txt"], ["--no-classes"], "are not paired"),
        (["train/0.jpg", "plane/0.jpg"], [], ""),
    ],
)
def test_subfolders_that_are_no_classes_get_a_warning(names, flags, words):
    folder(names)
    status, _, err = command("pack", "in", "out-%d.tar", *flags)
    assert status == 0 and (words in err if words else "warning" not in err)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.jsonl", '{"file_name": "007.jpg", "text": "é"}\n{"file_name": "gone.jpg", "text": "b"}\n'),
        ("metadata.csv", "\ufefffile_name,text\r\n007.jpg,é\r\ngone.jpg,b\r\n"),
    ],
)
def test_a_folders_metadata_becomes_the_samples_json(name, table):
    folder(["007.jpg", "8.jpg"])
    Path("in", name).write_text(table, newline="")
    report = facts("pack", "in", "out/%d.tar")
    found = {sample["jpg"]: json.loads(sample.get("json", "null")) for sample in packed(report)}
    assert found == {"007.jpg": {"file_name": "007.jpg", "text": "é"}, "8.jpg": None}
    assert (report["without_row"], report["unused_rows"]) == (["8.jpg"], ["gone.jpg"])


def test_keys_that_lose_their_dots_are_reported_or_kept():
    folder(["a.1.txt", "b.txt"])
    assert facts("pack", "in", "out/%d.tar")["renamed"] == ["a_1"]
    assert "subset" in command("pack", "in", "out/%d.tar", "--overwrite")[1]
    assert facts("pack", "in", "kept/%d.tar", "--key", "last_dot")["renamed"] == []
    assert sorted(WebLoader(Source("kept", key="last_dot"), fields="__key__")) == [("a.1",), ("b",)]


def labels_by_file(*options):
    return {sample["jpg"]: int(sample["cls"]) for sample in packed(facts("pack", "in", "out/%d.tar", *options))}


def test_folders_that_are_numbers_are_their_own_labels_or_need_a_list():
    folder([f"{n}/a.jpg" for n in range(12)])
    assert labels_by_file() == {f"{n}/a.jpg": n for n in range(12)}
    os.rename("in/3", "in/30")
    assert "Pass --classes" in refusal("pack", "in", "other/%d.tar")


def test_an_empty_folder_keeps_the_later_classes_in_their_places():
    folder(["ant/0.jpg", "cat/0.jpg"]), os.mkdir("in/bee")
    assert labels_by_file() == {"ant/0.jpg": 0, "cat/0.jpg": 2}


def test_a_list_may_name_nested_classes():
    folder(["a/arena/in/0.jpg", "a/arena/0.jpg", "b/barn/more/0.jpg"])
    Path("list.txt").write_text("b/barn\na/arena\na/arena/in\n")
    assert labels_by_file("--classes", "list.txt") == {
        "b/barn/more/0.jpg": 0,
        "a/arena/0.jpg": 1,
        "a/arena/in/0.jpg": 2,
    }


@pytest.mark.parametrize(
    "samples",
    [
        [{"tif": f"w{n}.tif", "masks.tif": f"w{n}_masks.tif"} for n in range(3)],
        [{"jpg": f"c/{n}.jpg", "seg.png": f"c/{n}-Seg.png", "cls": "0"} for n in range(2)],
        [{kind: f"{n}.{kind}", "txt": f"{n}.{kind}.txt"} for n, kind in enumerate(["jpg", "jpg", "webp"])],
        [{kind: f"c/a.{kind}", "txt": f"c/a.{kind}.txt", "cls": "0"} for kind in ("jpg", "png")],
    ],
)
def test_files_that_are_named_after_a_picture_belong_to_it(samples):
    folder([name for sample in samples for field, name in sample.items() if field != "cls"])
    found = packed(facts("pack", "in", "out/%d.tar"))
    assert len(found) == len(samples) and all(sample in found for sample in samples)


def test_the_reports_of_a_download_are_no_samples_and_its_folders_no_classes():
    folder([name for n in "01" for name in (f"{n}/{n}.jpg", f"{n}/{n}.txt", f"{n}_stats.json", f"{n}.parquet")])
    report = facts("pack", "in", "out/%d.tar")
    assert [sorted(sample) for sample in packed(report)] == [["jpg", "txt"]] * 2 and report["left_out_count"] == 4


def rows_by_file():
    return {s.get("jpg") or s["png"]: json.loads(s["json"]) for s in packed(facts("pack", "in", "out/%d.tar"))}


def test_metadata_has_numbers_where_a_whole_column_does_and_finds_files_by_any_path():
    folder(["images/1.jpg", "images/1.png"])
    full = Path("in/images/1.png").resolve()
    Path("in/metadata.csv").write_text(f"path;n;id;ok;text\nimages\\1.jpg ;1;007;True;12\n{full};-2.5;8;false;a\n")
    rows = {name: list(row.values())[1:] for name, row in rows_by_file().items()}
    assert rows == {"images/1.jpg": [1, "007", True, "12"], "images/1.png": [-2.5, "8", False, "a"]}
    assert not Path("out/shardindex.classes.txt").exists()


def test_metadata_in_parquet_may_name_a_second_file():
    import pyarrow.parquet

    folder(["photos/0.jpg", "edges/0.png"])
    row = {"file_name": "photos/0.jpg", "edge_file_name": "edges/0.png", "n": 3}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "in/metadata.parquet")
    (sample,) = packed(facts("pack", "in", "out/%d.tar"))
    assert sample == {"jpg": "photos/0.jpg", "edge.png": "edges/0.png", "json": json.dumps(row)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0.jpg,a\n1.jpg,b\n", "must be a header"),
        ("0|a|a\n1|b|b\n", "must be a header"),
        ("file_name,text\n", "no rows"),
        ("file_name;n\n0.jpg;1,500\n1.jpg;NaN\n", "comma of '1,500'"),
    ],
)
def test_metadata_that_is_unclear_is_refused(text, cause):
    folder(["0.jpg", "1.jpg"]), Path("in/metadata.csv").write_text(text)
    assert cause in refusal("pack", "in", "out/%d.tar")


@pytest.mark.parametrize("top", ["", "pets/"])
def test_a_zip_packs_as_its_folder_does(top):
    names = ["cat/1.jpg", "cat/é.jpg", "dog/1.jpg"]
    folder(names)
    with zipfile.ZipFile("in.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(top + name.replace("dog/", "dog\\"), name)
        archive.writestr("__MACOSX/cat/._1.jpg", "x")
    (first,), (second,) = (facts("pack", source, f"{source}-out/%d.tar")["shards"] for source in ("in", "in.zip"))
    assert Path(first).read_bytes() == Path(second).read_bytes() and not list(Path().glob(".*"))


def test_a_zip_cannot_write_outside_or_be_cut_unnoticed():
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.writestr("../../a.jpg", "x")
    assert facts("pack", "in.zip", "out/%d.tar")["samples"] == 1 and not list(Path("..").glob("a.jpg"))
    Path("in.zip").write_bytes(Path("in.zip").read_bytes()[:-9])
    assert "zip that can be read" in refusal("pack", "in.zip", "other/%d.tar")
