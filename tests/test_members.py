"""Members that are not images."""

import gzip
import io
import pickle
import sys

import msgpack
import numpy as np
import pytest
from helpers import encoded, frozen, noise, npy, run, script, tar_bytes, write_tar

from webloader import SampleError, WebLoader

BOM = b"\xef\xbb\xbf"


@pytest.fixture
def decoded(tmp_path):
    def decode(field, data, **options):
        ((value,),) = WebLoader(write_tar(tmp_path / "x.tar", [(f"0.{field}", data)]), fields=field, **options)
        return value

    return decode


@pytest.mark.parametrize(
    ("field", "data", "value"),
    [
        *[(field, b"12", 12) for field in "cls cls2 class count index inx id".split()],
        ("cls", BOM + b" -3 \r\n", -3),
        ("txt", BOM + "é\r\n".encode(), "é\r\n"),
        ("text", b"", ""),
        ("json", BOM + b'{"a": [1, null]}', {"a": [1, None]}),
        *[(field, msgpack.packb({1: "a"}), {1: "a"}) for field in ("mp", "msgpack", "msg")],
        ("caption.TXT.gz", gzip.compress(b"one") + gzip.compress(b" two"), "one two"),
        ("wav", b"RIFF", b"RIFF"),
    ],
)
def test_the_extension_picks_the_decoder(decoded, field, data, value):
    assert decoded(field, data) == value
    assert decoded(field, data, decode=False) == data


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"transforms": lambda array: array.__iadd__(0)}])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda array: array.astype(">i4")])
def test_arrays_come_in_a_form_that_torch_accepts(decoded, form, options):
    array = np.arange(600, dtype=np.int32).reshape(20, 30)
    value = decoded("Depth.npy", npy(form(array)), **options)
    assert frozen(value.reshape(20, 30)) == frozen(array)
    assert value.flags.writeable and value.flags.c_contiguous


def test_npz_and_torch_files(decoded):
    import torch

    np.savez_compressed(file := io.BytesIO(), a=np.arange(3), b=np.float32(2))
    assert frozen(decoded("npz", file.getvalue())) == frozen({"a": np.arange(3), "b": np.array(2, np.float32)})
    torch.save({"t": torch.arange(3)}, file := io.BytesIO())
    assert decoded("pth", file.getvalue())["t"].tolist() == [0, 1, 2]
    torch.save(io.StringIO, file := io.BytesIO())
    with pytest.raises(SampleError, match="weights_only"):
        decoded("pt", file.getvalue())


def test_decoders_override_by_field_then_by_extension(tmp_path):
    png = encoded(noise(4, 5))
    members = [("0.png", png), ("0.mask.png", png), ("0.cls", b"1 2"), ("0.txt.gz", gzip.compress(b"hi"))]
    decoders = {"PNG": "gray8", "mask.png": "bytes", "cls": bytes.split, "txt": bytes.upper}
    ((image, *rest),) = WebLoader(
        write_tar(tmp_path / "x.tar", members), fields="png mask.png cls txt.gz", decoders=decoders
    )
    assert (image.tolist(), rest) == (noise(4, 5).tolist(), [png, [b"1", b"2"], b"HI"])


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("cls", b""),
        ("cls", b"cat"),
        ("json", b'{"a": '),
        ("txt", b"caf\xe9"),
        ("npy", npy(np.zeros(9))[:-1]),
        ("txt.gz", b""),
    ],
)
def test_a_broken_member_names_its_field(decoded, field, data):
    with pytest.raises(SampleError) as caught:
        decoded(field, data)
    assert (caught.value.key, caught.value.field) == ("0", field)


@pytest.mark.parametrize(("field", "data"), [("pkl", pickle.dumps([{1}])), ("npy", npy(np.array([{1}])))])
def test_pickles_need_the_switch(decoded, field, data):
    with pytest.raises(SampleError, match="allow_pickle=True"):
        decoded(field, data)
    assert list(decoded(field, data, allow_pickle=True)) == [{1}]


def test_an_npz_bomb_is_refused(decoded):
    np.savez_compressed(file := io.BytesIO(), a=np.zeros(100_000))
    with pytest.raises(SampleError, match="max_member_size=10,000"):
        decoded("npz", file.getvalue(), max_member_size=10_000)


def write_bombs(folder):
    """Shards that would cost far more memory than there is, with the limit that stops each."""
    from test_archives import patched

    terabyte = patched(tar_bytes([("0.bin", b"x")]), 124, b"\x80" + (1 << 40).to_bytes(11))
    (folder / "terabyte.tgz").write_bytes(gzip.compress(terabyte))
    png, jpeg = encoded(noise(8, 8)), encoded(noise(8, 8), "JPEG")
    size = jpeg.index(b"\xff\xc0") + 5
    bombs = {
        "txt.gz": gzip.compress(bytes(1 << 24)) * 200,
        "png": png[:16] + (60_000).to_bytes(4) * 2 + png[24:],
        "jpg": jpeg[:size] + (60_000).to_bytes(2) * 2 + jpeg[size + 4 :],
        "ppm": b"P6 60000 60000 255 ",
    }
    paths = [str(folder / "terabyte.tgz"), *(write_tar(folder / f"{f}.tar", [(f"0.{f}", d)]) for f, d in bombs.items())]
    return dict(zip(paths, ["max_member_size"] * 2 + ["max_pixels"] * 3, strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_bombs_are_refused_under_a_memory_cap(tmp_path):
    bombs = write_bombs(tmp_path)
    code = f"""
        import resource
        from webloader import SampleError, WebLoader
        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))
        for path in {list(bombs)}:
            try:
                list(WebLoader(path))
            except SampleError as error:
                print(error)
    """
    for line, limit in zip(run(*script(tmp_path, code)).stdout.splitlines(), bombs.values(), strict=True):
        assert f"{limit}=" in line and "Raise that" in line
