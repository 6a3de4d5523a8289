"""The program that a newcomer writes gives the right result, or an error that says what to write."""

import bdb
import importlib.metadata
import itertools
import json
import lzma
import os
import random
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import described, labels, make_manifest, make_shards, noise, npy, run, tar_bytes, write_tar
from servers import Web, serving

import webloader
from webloader import (
    Blocks,
    LoaderError,
    MultiWebLoader,
    SampleError,
    ShardError,
    Source,
    StateError,
    WebLoader,
    tonumpy,
    totorch,
)

TENS = {"fields": "cls", "batch_size": 10}


def numbers(path, ids, size=0):
    return write_tar(
        path, [(f"{n:05d}.{f}", data) for n in ids for f, data in (("cls", b"%d" % n), ("bin", bytes(size)))]
    )


def table(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_the_version_is_the_packages():
    assert webloader.__version__ == importlib.metadata.version("webloader")


# shuffle=True


def test_shuffle_true_is_blocks_where_shards_can_be_entered(tmp_path, suffix):
    shards = make_shards(tmp_path, [50] * 3, suffix, described)
    loader = WebLoader(shards, shuffle=True, **TENS)
    assert len(loader) == 15 and labels(loader) == labels(WebLoader(shards, shuffle=Blocks(), **TENS))


@pytest.mark.parametrize("place", ["remote", "pipe", "xz"])
def test_elsewhere_it_is_a_window_with_one_warning(tmp_path, web, place):
    path = Path(numbers(tmp_path / "x.tar", range(60), 50_000))
    path.with_suffix(".txz").write_bytes(lzma.compress(path.read_bytes(), preset=0))
    url = {"remote": f"{web.url}/x.tar", "pipe": f"pipe:cat {path}", "xz": str(path.with_suffix(".txz"))}[place]
    loader = WebLoader(url, shuffle=True, max_memory=1 << 23, **TENS)
    with pytest.warns(RuntimeWarning, match="webloader index") as caught:
        first, _ = labels(loader), labels(loader)
    assert len(caught) == 1 and first == labels(WebLoader(url, shuffle=10_000, max_memory=1 << 23, **TENS))


@pytest.mark.filterwarnings("ignore:shuffle=True shuffles in a window")
def test_a_state_keeps_the_choice(tmp_path, web):
    path = numbers(tmp_path / "x.tar", range(60))
    remote, local = (WebLoader(url, shuffle=True, **TENS) for url in (f"{web.url}/x.tar", path))
    first = labels(itertools.islice(remote, 2))
    local.load_state_dict(remote.state_dict())
    assert first + labels(local) == labels(WebLoader(path, shuffle=10_000, **TENS))


# Secrets

TOKEN = {"headers": {"Authorization": "Bearer dummy-token"}}


def test_headers_go_only_to_hosts_that_the_user_or_a_local_manifest_names(tmp_path, web):
    with serving(Web(tmp_path)) as other:
        numbers(tmp_path / "a.tar", [0]), numbers(tmp_path / "b.tar", [1])
        (tmp_path / "all.json").write_text(json.dumps([f"{web.url}/a.tar", f"{other.url}/b.tar"]))

        def tokens(urls):
            web.requests.clear(), other.requests.clear()
            with MultiWebLoader(urls, storage_options=TOKEN, processes=1, **TENS) as loader:
                assert labels(loader)[:2] == [0, 1]
            return [{"Authorization" in headers for _, headers in server.requests} for server in (web, other)]

        assert tokens(f"{web.url}/all.json") == [{True}, {False}]
        assert (
            tokens(tmp_path / "all.json") == tokens([f"{web.url}/all.json", f"{other.url}/b.tar"]) == [{True}, {True}]
        )
        other.faults = itertools.repeat("401")
        with pytest.raises(ShardError, match="Only a remote manifest names this host"):
            tokens(f"{web.url}/all.json")


def test_a_drivers_options_do_not_go_where_only_a_remote_manifest_points(tmp_path, web, monkeypatch):
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem

    heard = []

    class Recording(MemoryFileSystem):
        protocol, cachable = "recording", False

        def __init__(self, **options):
            heard.append(options)
            super().__init__()

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "recording", Recording)
    assert fsspec.get_filesystem_class("recording") is Recording
    (tmp_path / "all.json").write_text(json.dumps(["recording://elsewhere/a.tar"]))
    for urls, expected in (f"{web.url}/all.json", {}), (tmp_path / "all.json", {"password": "dummy"}):
        with pytest.raises(ShardError):
            list(WebLoader(urls, storage_options={"password": "dummy"}))
        assert heard[-1] == expected


def test_index_writes_no_signature_and_no_login(tmp_path, web):
    numbers(tmp_path / "a.tar", range(5))
    url = web.url.replace("://", "://me:dummy-secret@") + "/a.tar?download=true&sig=dummy-secret"
    said = run(sys.executable, "-m", "webloader", "index", url, "--offsets", "-o", tmp_path / "all.json").stdout
    assert "without their signatures" in said and "a.tar?download=true" in (tmp_path / "all.json").read_text()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"dummy-secret" in path.read_bytes()]
    assert sorted(labels(WebLoader(tmp_path / "all.json", shuffle=True, **TENS))) == list(range(5))


def test_an_index_that_is_built_on_first_use_is_private(tmp_path, request):
    request.addfinalizer(lambda mask=os.umask(0o022): os.umask(mask))  # noqa: B008
    len(WebLoader(numbers(tmp_path / "a.tar", range(5)), shuffle=True, cache_dir=tmp_path / "cache", **TENS))
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "cache").rglob("*.index")} == {0o600}


# Pipelines


def packing(samples):
    tokens = []
    for sample in samples:
        tokens += [sample["cls"]] * 3
        if len(tokens) >= 8:
            yield {"cls": np.array(tokens[:8])}
            del tokens[:8]


def in_fours(samples):
    return ({"cls": sum(sample["cls"] for sample in four)} for four in zip(*[samples] * 4, strict=False))


def shuffling(samples):
    return random.sample(held := list(samples), len(held))


def holding_all(samples):
    return (sample for number, sample in enumerate(samples) if number > 100)


@pytest.mark.parametrize("errors", ["raise", "skip"])
@pytest.mark.parametrize("stage", [packing, in_fours, shuffling, holding_all])
def test_a_pipeline_that_works_across_samples_is_refused(tmp_path, stage, errors):
    with pytest.raises(LoaderError, match=r"use batching.*use shuffle"):
        list(WebLoader(numbers(tmp_path / "x.tar", range(80)), pipeline=stage, errors=errors, **TENS))


def one_draw_a_call(samples):
    offset = random.random()
    return (sample | {"cls": sample["cls"] + offset} for sample in samples)


FINE = {
    "a random filter": lambda samples: (sample for sample in samples if random.random() < 0.9),
    "a filter that nobody can seed": lambda samples: (sample for sample in samples if os.urandom(1) < b"\xe0"),
    "a map that reads ahead": lambda samples: [{"cls": sample["cls"]} for sample in list(samples)],
    "one draw a call": one_draw_a_call,
}


@pytest.mark.parametrize("name", FINE)
def test_other_pipelines_work(tmp_path, name):
    found = labels(WebLoader(numbers(tmp_path / "x.tar", range(200)), pipeline=FINE[name], **TENS))
    assert len(found) > 140 and found == sorted(set(found))


# Joins


def joined(tmp_path, keys, rows, shards=1, **options):
    urls = [write_tar(tmp_path / f"{n}.tar", [(f"{key}.txt", b"old") for key in keys]) for n in range(shards)]
    source = Source(urls, join=table(tmp_path / "rows.jsonl", ({"key": key, "txt": "new"} for key in rows)))
    return WebLoader(source, fields="txt", **options)


KEYS = [f"{n:05d}" for n in range(1200)]


@pytest.mark.parametrize(
    ("rows", "shards", "shown"),
    [
        (range(1200), 1, "'00000' has no row.*'0'"),
        ([*KEYS[:-1], "1199"], 1, "'01199' has no row.*'1199'"),
        ([f"img/{key}.jpg" for key in KEYS], 1, "like '00000'.*'img/00000.jpg'"),
        (["77777"], 1, "None of 1,200 samples"),
        (KEYS, 2, "'00000' .* serves a sample"),
    ],
)
def test_a_join_whose_keys_do_not_fit_is_refused(tmp_path, rows, shards, shown):
    with pytest.raises(LoaderError, match=shown):
        list(joined(tmp_path, KEYS, rows, shards, errors="skip"))


def test_it_is_refused_before_the_first_batch_where_the_keys_show_it(tmp_path):
    for rows in range(1200), [f"{key}.jpg" for key in KEYS]:
        with pytest.raises(LoaderError, match="on="):
            next(iter(joined(tmp_path, KEYS, rows, shuffle=1000, batch_size=10, epochs=None)))


def test_a_table_may_correct_a_few_samples(tmp_path):
    assert list(joined(tmp_path, KEYS, KEYS[-2:])).count(("new",)) == 2
    assert list(joined(tmp_path, ["a", *KEYS, "A"], ["A"])).count(("new",)) == 1


def test_a_resume_is_refused_if_select_or_expand_now_gives_other_samples(tmp_path):
    url = numbers(tmp_path / "x.tar", range(100))
    for make in (
        lambda bad: Source(url, select=lambda sample: sample["cls"] % 5 != bad),
        lambda bad: Source(url, expand=lambda sample: [{}] * (sample["cls"] % 5 != bad)),
    ):
        before, after = (WebLoader(make(bad), shuffle=40, **TENS) for bad in range(2))
        next(iter(before))
        after.load_state_dict(before.state_dict())
        with pytest.raises(StateError, match="select or expand does not give what it gave"):
            next(iter(after))


# Mixes


def test_weights_need_an_endless_loader(tmp_path):
    mix = {"a": Source(numbers(tmp_path / "a.tar", [0]), weight=9), "b": numbers(tmp_path / "b.tar", [1])}
    with pytest.raises(ValueError, match="epochs=None"):
        WebLoader(mix)


@pytest.mark.parametrize("known", ["counted", "local", "remote", "a subset"])
def test_the_sources_of_a_finite_mix_end_together(tmp_path, web, known):
    (tmp_path / "many").mkdir(), (tmp_path / "few").mkdir()
    many = [
        numbers(tmp_path / f"many/{n}.tgz", range(n * 100, n * 100 + 100)) for n in range(8 if "sub" in known else 4)
    ]
    few = [numbers(tmp_path / "few/0.tar", range(1000, 1100), 150_000)]  # which has by far the more bytes
    if known == "counted":
        many, few = make_manifest(many, [100] * 4), make_manifest(few, [100])
    elif known == "remote":
        many, few = ([url.replace(str(tmp_path), web.url) for url in urls] for urls in (many, few))
    order = labels(WebLoader({"many": Source(many, subset=(0, 0.5) if "sub" in known else None), "few": few}, **TENS))
    assert [sum(part >= 1000) for part in np.array_split(np.array(order), 5)] == pytest.approx([20] * 5, abs=6)


def test_a_finite_mix_resumes_and_is_weighed_again_for_the_next_epoch(tmp_path):
    mix = {"a": numbers(tmp_path / "a.tar", range(80)), "b": numbers(tmp_path / "b.tar", range(80, 100))}
    first, second, unbroken = (WebLoader(mix, shuffle=30, **TENS) for _ in range(3))
    seen = labels(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert seen + labels(second) == labels(unbroken) and labels(second) == labels(unbroken)


# Ranks and trainers


def test_tasks_with_no_rank_are_refused_but_a_batch_script_is_alone(tmp_path, monkeypatch):
    url = numbers(tmp_path / "x.tar", range(20))
    monkeypatch.setenv("SLURM_NTASKS", "4"), monkeypatch.setenv("SLURM_PROCID", "0")
    assert len(labels(WebLoader(url, **TENS))) == 20
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(LoaderError, match=r"rank= from SLURM_PROCID and world_size="):
        list(WebLoader(url, **TENS))


@pytest.mark.filterwarnings("ignore")
def test_the_trainers_seed_reaches_a_loader_that_has_none(tmp_path):
    import torch
    from transformers import TrainingArguments

    from webloader.huggingface import Trainer

    class Model(torch.nn.Linear):
        def forward(self, labels):
            self.seen += labels.tolist()
            return {"loss": self.weight.sum()}

    def order(own=None, steps=2, checkpoint=None, **seeds):
        (model := Model(1, 1)).seen = []
        loader = WebLoader(url, fields={"labels": "cls"}, shuffle=100, batch_size=10, **own or {})
        arguments = TrainingArguments(tmp_path / "run", max_steps=steps, use_cpu=True, save_steps=1, **seeds)
        Trainer(model, arguments, train_dataset=loader).train(checkpoint)
        return model.seen

    url = numbers(tmp_path / "x.tar", range(100))
    assert order(seed=1) == order(data_seed=1, seed=2) == order({"seed": 1}, seed=2) != order(seed=2)
    with_zero = order({"seed": 0}, 4)
    assert order(steps=4, checkpoint=str(tmp_path / "run/checkpoint-2"), seed=7) == with_zero[20:]


# Converters


@pytest.mark.parametrize("argument", ["converters", "batch_transforms"])
def test_the_batch_axis_stays_first(tmp_path, argument):
    points = noise(4, 20, 3)
    url = write_tar(tmp_path / "x.tar", [(f"{n}.npy", npy(cloud)) for n, cloud in enumerate(points)])
    for chain in [totorch()], [totorch(transpose=False), tonumpy()]:
        ((batch,),) = WebLoader(url, fields="npy", batch_size=4, **{argument: [chain]})
        assert np.array_equal(batch, points)


# Bad data


@pytest.mark.parametrize("argument", ["transforms", "select"])
@pytest.mark.parametrize("errors", ["skip", "replace"])
@pytest.mark.parametrize("bug", [NameError, ModuleNotFoundError, bdb.BdbQuit])
def test_a_bug_is_no_bad_data(tmp_path, argument, errors, bug):
    def rarely(value):
        if (value if isinstance(value, int) else value["cls"]) == 37:
            raise bug("a typo")
        return 1

    with pytest.raises(SampleError, match=f"key '00037'.*{bug.__name__}: a typo.$"):
        list(WebLoader(numbers(tmp_path / "x.tar", range(50)), errors=errors, **{argument: rarely}, **TENS))


@pytest.mark.parametrize(("samples", "every", "raises"), [(600, 3, True), (290, 3, False), (1200, 11, False)])
@pytest.mark.parametrize("options", [{}, {"errors": "replace"}, {"epochs": None, "batches": 40}], ids=str)
def test_losing_over_a_tenth_raises_unless_max_errors_is_given(tmp_path, samples, every, raises, options):
    url = write_tar(tmp_path / "x.tar", [(f"{n}.cls", b"1" if n % every else b"one") for n in range(samples)])
    options = {"errors": "skip", **TENS, **options}
    assert labels(WebLoader(url, max_errors=1000, **options))
    if raises or (every == 3 and "batches" in options):
        with pytest.raises(SampleError, match=r"samples are bad.*pass max_errors"):
            list(WebLoader(url, **options))
    else:
        assert labels(WebLoader(url, **options))


@pytest.mark.parametrize("options", [{"errors": "skip"}, {"pipeline": iter}, {"exclude": ["00003"]}], ids=list)
def test_a_length_is_exact_or_the_users_own_bound(tmp_path, options):
    urls = make_manifest([numbers(tmp_path / "x.tar", range(41))], [41])
    assert len(WebLoader(urls, 3, **options, **TENS)) == 3
    for batches in None, 9:
        with pytest.raises(TypeError, match="depend on the data"):
            len(WebLoader(urls, batches, **options, **TENS))


# Arguments with no effect


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"fields": "cls", "decoders": {"pgn": "raw"}}, "Write 'png'"),
        ({"fields": "mask.png", "decoders": {"masks.png": "raw"}}, "Write 'mask.png'"),
        ({"decoders": {"mask": "raw"}}, "'mask'.*'mask.png'"),
        ({"transforms": {"jpg": abs}}, "'jpg'"),
        ({"converters": {"label": abs}}, "'label'"),
        ({"shuffle": True, "shardshuffle": False}, "shuffle=10_000"),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(tmp_path, options, shown):
    path = tmp_path / "x.tar"
    path.write_bytes(tar_bytes([(f"{n}.{field}", b"1") for n in range(3) for field in ("cls", "mask.png")]))
    with pytest.raises((ValueError, LoaderError), match=shown):
        list(WebLoader(path, **{"decode": False} | options))


@pytest.mark.parametrize(
    "options",
    [
        {"cache_size": 10**6},
        {"max_errors": 5},
        {"decoders": {"flac": "bytes"}},
        {"fields": "cls txt?", "transforms": str},
    ],
    ids=list,
)
def test_what_is_harmless_is_accepted(tmp_path, options):
    assert len(list(WebLoader(numbers(tmp_path / "x.tar", range(3)), **options))) == 3
