"""Properties of the tar walker, and of its short cut."""

import io
import tarfile
from unittest import mock

from helpers import entry, tar_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from walking import Memory, groups, with_checksums

from webloader.tar import grouping
from webloader.tar.walk import walk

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
    *found, end = walk(Memory(data))
    assert [(s, n.decode(), o, size, link.target.decode() if link else "") for s, n, o, size, link in found] == expected
    assert end[1] is None


def regular(prefix="", count=12):
    return [(f"{prefix}{n}.{field}", b"%d" % n * 99) for n in range(count) for field in ("cls", "left.txt")]


def test_look_alike_samples_take_the_short_cut():
    with mock.patch.object(grouping, "split_name", wraps=grouping.split_name) as singly:
        assert len(groups(tar_bytes(regular("./v1.0/", 100), mtime=1.5))) == 100
    assert singly.call_count < 10


odd_names = st.sampled_from(
    "0.cls 5.cls 11.left.txt .cls ._3.cls a.b.cls d/.cls ./4.cls ././x.cls __MACOSX/x.cls NEWS Thumbs.db é.cls".split()
)


@settings(max_examples=400)
@given(
    prefix=st.sampled_from(["", "./", "v1.0/"]),
    inserted=st.lists(st.tuples(st.integers(0, 24), st.tuples(odd_names, contents | st.just(bytes(5000)))), max_size=2),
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
)
def test_the_short_cut_changes_nothing(prefix, inserted, renamed, changes, mend, fields, mtime):
    members = regular(prefix)
    for number, key in renamed.items():
        members[2 * number : 2 * number + 2] = [(f"{key}.cls", b"1"), (f"{key}.left.txt", b"1")]
    for place, member in inserted:
        members.insert(place, member)
    data = bytearray(tar_bytes(members, mtime=mtime))
    for block, at, value in changes:
        data[(block * 512 + at) % len(data)] = value
    data = with_checksums(data) if mend else bytes(data)
    assert groups(data, fields) == groups(data, fields, bulk=False)
