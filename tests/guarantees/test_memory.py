"""The wire, the arena and the bounds on what is in flight."""

import collections
import contextlib
import gzip
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from helpers import arenas, eventually, frozen, labels, make_shards, noise, run, script, stream, workers
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

from webloader import MultiWebLoader, WebLoader
from webloader.workers.arena import Arena
from webloader.workers.wire import LARGE, Serializer, deserialize

needs_memfd = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")

small = arrays.arrays(
    arrays.boolean_dtypes()
    | arrays.integer_dtypes()
    | arrays.floating_dtypes()
    | arrays.complex_number_dtypes()
    | arrays.unicode_string_dtypes(endianness="="),
    arrays.array_shapes(min_dims=0, min_side=0),
)
large = st.builds(
    lambda dtype, view: view(noise(3, LARGE).astype(dtype)),
    st.sampled_from(["u1", ">i4", "f8", "?"]),
    st.sampled_from([np.asarray, np.transpose, np.flip, lambda array: array[::2]]),
)
leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters(exclude_categories=[]))
    | st.binary()
    | st.frozensets(st.integers())
    | small
    | large
)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers() | st.tuples(st.booleans()), inner)
    ),
    max_leaves=8,
)


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=needs_memfd)])
@settings(max_examples=60)
@given(value=values)
def test_the_wire_keeps_values_and_types(shared, value):
    arena = Arena.create(1) if shared else None
    frames = (Serializer(arena, 0) if shared else Serializer()).serialize(value)
    back = deserialize([bytearray(frame) for frame in frames], arena)
    assert frozen(back) == frozen(value) and type(back) is type(value)
    if arena:
        assert len(frames) == 1
        arena.close()


def test_the_wire_keeps_tensors_and_subclasses():
    import torch

    tensors = [torch.arange(6.0).view(2, 3).T.bfloat16(), torch.tensor(True), torch.empty(0, 2), torch.rand(LARGE)]
    others = [collections.OrderedDict(a=1), np.float32(1.5), time.gmtime(0)]
    back = deserialize([bytearray(frame) for frame in Serializer().serialize(tensors + others)])
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(back, tensors, strict=False))
    assert [(type(value), value) for value in back[4:]] == [(type(value), value) for value in others]


@needs_memfd
def test_a_slot_is_free_only_when_its_last_view_is_gone():
    import torch

    arena = Arena.create(1)
    free = arena.claim(1)
    lease = arena.lease(free)
    view = torch.from_numpy(deserialize(Serializer(arena, lease.slot).serialize(noise(4, LARGE)), arena).T[5:])[1]
    del lease
    assert arena.lease(free) is None
    del view
    assert arena.lease(free).slot == 0
    arena.close()


@needs_memfd
def test_large_batches_lie_in_the_arena_and_small_ones_do_not(shards):
    images, classes = next(iter(MultiWebLoader(shards, fields="png cls", batch_size=10, processes=1)))
    with open("/proc/self/maps") as maps:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if "memfd:webloader" in line]
    assert [any(start <= array.ctypes.data < end for start, end in spans) for array in (images, classes)] == [
        True,
        False,
    ]


def test_without_an_arena_arrays_travel_as_frames(shards, tmp_path):
    code = f"""
        import resource
        from webloader import MultiWebLoader, WebLoader
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        ours, expected = (list(make({shards}, fields="png", batch_size=50)) for make in (MultiWebLoader, WebLoader))
        print([(a[0] == b[0]).all() and a[0].flags.writeable for a, b in zip(ours, expected, strict=True)])
    """
    assert run(*script(tmp_path, code)).stdout == "[True, True]\n"


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize("options", [{"batch_size": 10}, {}, {"batch_size": 10, "errors": "skip"}])
def test_writing_to_a_batch_disturbs_no_other(shards, processes, options):
    expected = stream(WebLoader(shards, fields="png cls", epochs=3, **options))
    for step, batch in enumerate(MultiWebLoader(shards, fields="png cls", epochs=3, processes=processes, **options)):
        assert frozen(batch) == expected[step]
        batch[0][...] = -1


def settle():
    """Wait until the workers have nothing left to do, however slow the machine is."""

    def idle():
        before = [(worker.status(), worker.num_ctx_switches().involuntary) for worker in workers()]
        time.sleep(0.05)
        now = [(worker.status(), worker.num_ctx_switches().involuntary) for worker in workers()]
        return before == now and all(status == psutil.STATUS_SLEEPING for status, _ in now)

    assert eventually(idle)


@pytest.mark.parametrize(("options", "most"), [({"queue_size": 3}, 5), ({"queue_size": 50, "max_memory": 1 << 21}, 7)])
def test_prefetch_stops_for_a_consumer_that_sleeps(shards, tmp_path, options, most):
    def note(batch):
        with open(tmp_path / "made", "ab") as file:
            file.write(b".")
        return batch

    loader = MultiWebLoader(
        shards, epochs=None, fields="png", batch_size=10, batch_transforms=note, processes=2, **options
    )
    for step, _ in zip(range(1, 6), loader, strict=False):
        settle()
        assert step + 2 <= (tmp_path / "made").stat().st_size < step + most


def test_the_reader_does_not_run_ahead_of_the_memory_bound(tmp_path):
    (shard,) = make_shards(tmp_path, [200], members=lambda ids: ((f"{n}.bin", bytes(100_000)) for n in ids))
    batches = iter(MultiWebLoader(f"pipe:tee {tmp_path}/read < {shard}", batch_size=2, max_memory=1 << 21, processes=1))
    next(batches)
    assert eventually(lambda: (tmp_path / "read").stat().st_size > 1 << 19)  # it does read ahead
    settle()
    assert (tmp_path / "read").stat().st_size < 1 << 21
    assert len(list(batches)) == 99


@needs_memfd
def test_a_task_of_large_streamed_members_is_held_once(tmp_path):
    size, header = 20 << 20, tarfile.TarInfo()
    header.size, body = size, gzip.compress(bytes(size), 1)
    with open(path := tmp_path / "x.tgz", "wb") as file:
        for n in range(48):
            header.name = f"{n}.bin"
            file.write(gzip.compress(header.tobuf()) + body)
        file.write(gzip.compress(bytes(1024)))
    loader = MultiWebLoader(path, fields="bin", batch_size=12, processes=1, max_memory=1 << 26, transforms=len)
    peak = 0
    with ThreadPoolExecutor(1) as thread:
        batches = thread.submit(labels, loader)
        while not batches.done():
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(worker.memory_full_info().pss for worker in workers()))
            time.sleep(0.02)
    loader.close()
    assert batches.result() == [size] * 48 and 12 * size < peak < 2 * 12 * size


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a memfd")
def test_batches_are_shared_also_where_python_lacks_memfd_create(shards, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    with MultiWebLoader(shards, fields="cls", batch_size=4, processes=1) as loader:
        next(iter(loader))
        assert arenas()
