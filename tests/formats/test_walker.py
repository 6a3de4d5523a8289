"""Properties of the tar walker, and of its kernel."""

import io
import tarfile
from unittest import mock

import pytest
from helpers import entry, tar_bytes
from hypothesis import given, settings, strategies as st
from walking import groups, in_memory, with_checksums

from webloader import kernels
from webloader.formats import tar_samples as grouping
from webloader.formats.tar_headers import walk

formats = st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
times = st.sampled_from([0, 1.5])
names = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), min_size=1, max_size=160)
names = names.filter(lambda name: not name.endswith("/"))
contents = st.binary(max_size=700) | st.sampled_from([bytes(1024), tar_bytes([("in.cls", b"1")])[:2048]])
members = (
    st.tuples(names, contents)
    | st.builds(entry, names, st.just(tarfile.DIRTYPE))
    | st.builds(entry, names, st.sampled_from([tarfile.SYMTYPE, tarfile.LNKTYPE]), names)
)


@given(st.lists(members, max_size=6), formats, times)
def test_the_walker_agrees_with_tarfile(members, format, mtime):
    data = tar_bytes(members, format, mtime)
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as tar:
        expected = [(m.offset, m.name, m.offset_data, m.size, m.linkname) for m in tar if not m.isdir()]
    *found, end = walk(in_memory(data))
    assert [(s, n.decode(), o, size, link.target.decode() if link else "") for s, n, o, size, link in found] == expected
    assert end[1] is None


def regular(prefix="", count=12, size=99):
    return [(f"{prefix}{n}.{field}", b"%d" % n * size) for n in range(count) for field in ("cls", "left.txt")]


@pytest.mark.skipif(not kernels.instructions, reason="needs the kernels")
@pytest.mark.parametrize("chunk", [None, 1 << 20])
@pytest.mark.parametrize("size", [0, 99, 3000])
def test_samples_of_known_kinds_go_through_the_kernel(chunk, size):
    members = regular("./v1.0/", 1100, size)
    members = [(name.replace("left", "right") if n % 6 == 1 else name, data) for n, (name, data) in enumerate(members)]
    data = tar_bytes(members, mtime=1.5)
    with mock.patch.object(grouping, "split_name", wraps=grouping.split_name) as singly:
        found = groups(data, chunk=chunk)
    assert len(found) == 1100 and singly.call_count < 220
    assert found == groups(data, chunk=chunk, kernel=False)


def test_a_sample_that_came_in_parts_teaches_the_kernel_nothing():
    names = "0.json 1.txt 0.txt 0.json 2.txt 2.json 3.txt 3.json 4.txt 4.json".split()
    found = groups(tar_bytes([(name, name.encode()) for name in names]), "txt")
    assert [cells[0][2] for (_, _, cells), _ in found] == [b"1.txt", b"0.txt", b"2.txt", b"3.txt", b"4.txt"]


odd_names = st.sampled_from(
    "0.cls 5.cls 11.left.txt .cls ._3.cls a.b.cls d/.cls ./4.cls ././x.cls __MACOSX/x.cls NEWS Thumbs.db é.cls".split()
)


@settings(max_examples=800)
@given(
    prefix=st.sampled_from(["", "./", "v1.0/"]),
    inserted=st.lists(
        st.tuples(st.integers(0, 24), st.tuples(odd_names, contents | st.just(bytes(20_000)))), max_size=2
    ),
    renamed=st.dictionaries(
        st.integers(0, 11), st.sampled_from(["", "3", "a.b", "./3", "d/", "__MACOSX/x"]), max_size=1
    ),
    changes=st.lists(
        st.tuples(st.integers(0, 95), st.sampled_from([0, 2, 124, 134, 135, 150, 156, 257, 345]), st.integers(0, 255)),
        max_size=2,
    ),
    mend=st.booleans(),
    fields=st.sampled_from([None, "cls", "cls left.txt", "__key__"]),
    mtime=times,
    chunk=st.sampled_from([None, 7000, 1 << 20]),
    last_dot=st.booleans(),
    tail=st.sampled_from([-9000, -3000, 0, 0, 0, 512, 30_000]),
)
def test_the_kernel_changes_nothing(prefix, inserted, renamed, changes, mend, fields, mtime, chunk, last_dot, tail):
    members = regular(prefix)
    for number, key in renamed.items():
        members[2 * number : 2 * number + 2] = [(f"{key}.cls", b"1"), (f"{key}.left.txt", b"1")]
    for place, member in inserted:
        members.insert(place, member)
    data = bytearray(tar_bytes(members, mtime=mtime))
    for block, at, value in changes:
        data[(block * 512 + at) % len(data)] = value
    data = with_checksums(data) if mend else bytes(data)
    data = data[:tail] if tail < 0 else data + bytes(tail)
    options = {"fields": fields, "chunk": chunk, "last_dot": last_dot}
    assert groups(data, **options) == groups(data, **options, kernel=False)
