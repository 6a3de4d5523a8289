"""Builders and oracles. They use tarfile and Pillow, never the code under test."""

import gzip
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

ROOT = Path(__file__).parents[2]
SAMPLE = str(ROOT / "testdata/sample.tgz")
IMAGENET = str(ROOT / "testdata/imagenet-000000.tgz")


def tar_bytes(members, format=tarfile.PAX_FORMAT, mtime=0):
    """`members` are (name, bytes) pairs, or TarInfos that have no data."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format, encoding="utf-8") as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                header = tarfile.TarInfo(member[0])
                header.size, header.mtime = len(member[1]), mtime
                tar.addfile(header, io.BytesIO(member[1]))
    return file.getvalue()


def write_tar(path, members, **options):
    data = tar_bytes(members, **options)
    Path(path).write_bytes(gzip.compress(data, 1) if str(path).endswith("gz") else data)
    return str(path)


def write_rows(path, rows, group=None, **options):
    """As Parquet with row groups of so many, or as JSON Lines."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith(".parquet"):
        import pyarrow.parquet

        table = rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, path, group, **options)
    else:
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        Path(path).write_bytes(gzip.compress(data, 1) if str(path).endswith("gz") else data)
    return str(path)


def entry(name, kind, target=""):
    header = tarfile.TarInfo(name)
    header.type, header.linkname = kind, target
    return header


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, kind, **options)
    return file.getvalue()


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def picture(height, width, seed=0):
    """Detail at several scales, like a photograph's."""
    layers = [Image.fromarray(noise(n, n, 3, seed=seed)).resize((width, height), Image.BICUBIC) for n in (4, 24, 160)]
    return np.average(np.array(layers), 0, (5, 3, 2)).astype(np.uint8)


def numbered(ids, side=20):
    """Members whose label is the sample's number."""
    for n in ids:
        yield f"{n:05d}.cls", b"%d" % n
        yield f"{n:05d}.png", encoded(noise(side, side, 3, seed=n))


def described(ids):
    """Members whose label is the sample's number, and whose other values follow from it."""
    for n in ids:
        yield f"{n:05d}.cls", b"%d" % n
        yield f"{n:05d}.json", b'{"n": %d, "length": %d}' % (n, len(document(n)))
        yield f"{n:05d}.npy", npy(document(n))


def document(n):
    return np.arange(1 + n * 7 % 11, dtype=np.int32) + 100 * n + 1


def make_shards(folder, counts, suffix=".tar", members=numbered, first=0):
    Path(folder).mkdir(exist_ok=True)
    starts = np.cumsum([first, *counts])
    return [
        write_tar(Path(folder) / f"shard-{n:03d}{suffix}", members(range(starts[n], starts[n + 1])))
        for n in range(len(counts))
    ]


def make_manifest(paths, counts):
    path = Path(paths[0]).with_name("sizes.json")
    path.write_text(json.dumps({Path(shard).name: count for shard, count in zip(paths, counts, strict=True)}))
    return str(path)


def by_tarfile(*paths):
    """Each sample of sorted shards, as a dict of bytes."""
    samples = []
    for path in paths:
        found = {}
        with tarfile.open(path) as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                folder, slash, base = member.name.removeprefix("./").rpartition("/")
                stem, _, field = base.partition(".")
                key = folder + slash + stem
                found.setdefault(key, {"__key__": key, "__url__": str(path)})[field] = tar.extractfile(member).read()
        samples += found.values()
    return samples


def labels(batches, field=-1):
    return [int(label) for batch in batches for label in batch[field]]


def frozen(value):
    """A comparable form of a batch that keeps every bit, shape and type."""
    if hasattr(value, "shape"):
        array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
        return type(value).__name__, array.dtype.str, array.shape, hashlib.sha1(array.tobytes()).hexdigest()
    if isinstance(value, dict):
        return {name: frozen(item) for name, item in value.items()}
    return type(value)(map(frozen, value)) if isinstance(value, list | tuple) else value


def stream(loader):
    return [frozen(item) for item in loader]


def real_labels(loader):
    """Without the padding."""
    return [int(label) for batch in loader for label in batch[-1][: len(batch[-1]) - loader.padding]]


def record(loader):
    """Each step's batch with its padding and origins, and the state after it."""
    steps, states = [], []
    for batch in loader:
        steps.append((frozen(batch), loader.padding, loader.origins))
        states.append(json.loads(json.dumps(loader.state_dict())))
    return steps, states


def own_processes(pid=None):
    """All that a process's loaders have started and that live, oldest first."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if "webloader.workers" in child.cmdline():
                found.append(child)
    return sorted(found, key=lambda child: (child.create_time(), child.pid))


def fork_servers(pid=None):
    found = []
    for process in own_processes(pid):
        with suppress(psutil.Error):
            if "server" in process.cmdline() and process.ppid() == (pid or os.getpid()):
                found.append(process)
    return found


def workers(pid=None):
    """A new loader's reader, then its decode workers."""
    servers = fork_servers(pid)
    return [process for process in own_processes(pid) if process not in servers]


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def arenas():
    """How many of the loader's shared memory files this process has open."""
    count = 0
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            count += "memfd:webloader" in os.readlink(descriptor)
    return count


def eventually(condition, seconds=30):
    """The limit only ends a test that would hang. It says nothing of speed."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def run(*command, check=True, timeout=100, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def script(folder, code):
    path = Path(folder) / "script.py"
    path.write_text(textwrap.dedent(code))
    return [sys.executable, str(path)]


def torchrun(ranks, *command, restarts=0, **options):
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run(*launch, *loopback, *command, **options)


def patched(data, at, value, header=0, signed=False):
    """Change a header and give it the right checksum."""
    block = bytearray(data[header : header + 512])
    block[at : at + len(value)] = value
    block[148:156] = b" " * 8
    block[148:156] = b"%06o\0 " % sum(byte - 256 * (signed and byte > 127) for byte in block)
    return data[:header] + block + data[header + 512 :]
