"""A writer that nobody closes, and a second run with the same names."""

import tarfile

import pytest
from helpers import run, script

from webloader import ShardWriter, TarWriter

PROGRAM = """
    import contextlib, gc, os, sys, webloader

    def written():
        writer = webloader.ShardWriter("part-%d.tgz", maxcount=10)
        for n in range(25):
            writer.write(dict(__key__=n, cls=n))
        return writer

    def failing():
        writer = written()
        raise KeyboardInterrupt
"""
ENDINGS = {
    "the program ends": ("writer = written()", 25),
    "it is dropped": ("written(); os._exit(0)", 25),
    "it is collected": ("cycle = [written()]; cycle.append(cycle); del cycle; gc.collect(); os._exit(0)", 25),
    "it is dropped after another's exception": (
        "writer = written()\ntry: 1 / 0\nexcept Exception: pass\ndel writer; os._exit(0)",
        25,
    ),
    "a fork ends first": ("writer = written()\nif not (pid := os.fork()): sys.exit()\nos.waitpid(pid, 0)", 25),
    "only a fork ends": ("writer = written()\nif not os.fork(): sys.exit()\nos.wait(); os._exit(0)", 20),
    "an exception ends the program": ("writer = written(); 1 / 0", 20),
    "an exception ends a function": ("failing()", 20),
    "it is caught": ("try: failing()\nexcept BaseException: pass", 20),
    "it is caught by name": ("try: failing()\nexcept BaseException as error: pass", 20),
    "it is suppressed": ("with contextlib.suppress(BaseException): failing()", 20),
}


def stored(folder):
    names = []
    for path in folder.glob("part-*"):
        with tarfile.open(path) as tar:
            names += tar.getnames()
    return sorted(names)


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_last_shard_is_finished_unless_an_exception_cut_it_short(tmp_path, ending):
    code, samples = ENDINGS[ending]
    done = run(*script(tmp_path, PROGRAM + "\n    " + code.replace("\n", "\n    ")), cwd=tmp_path, check=False)
    assert stored(tmp_path) == sorted(f"{n}.cls" for n in range(samples))
    assert ("is discarded" in done.stderr) == (samples == 20 and "fork" not in ending), done.stderr


def test_a_second_run_is_refused_or_leaves_only_its_own_shards(tmp_path):
    def write(prefix, count, **options):
        with ShardWriter(tmp_path / "part-%d.tar", maxcount=2, **options) as writer:
            for n in range(count):
                writer.write({"__key__": f"{prefix}{n}", "cls": n})

    write("old", 6)
    (tmp_path / "part-0.tar").unlink()
    for again in lambda: write("new", 2), lambda: TarWriter(tmp_path / "part-1.tar"):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            again()
    TarWriter(tmp_path / "part-1.tar", overwrite=True)  # it is dropped with nothing written
    assert stored(tmp_path) == [f"old{n}.cls" for n in range(2, 6)]
    write("new", 3, overwrite=True)
    assert stored(tmp_path) == ["new0.cls", "new1.cls", "new2.cls"]
