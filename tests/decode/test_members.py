"""Members that are not images."""

import gzip
import io
import pickle
import sys

import msgpack
import numpy as np
import pytest
from bombs import write_bombs
from helpers import encoded, frozen, noise, npy, run, script, write_tar

from webloader import SampleError, WebLoader
from webloader.decode.members import Codecs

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
    assert decoded("pth", saved({"t": torch.arange(3)}))["t"].tolist() == [0, 1, 2]
    with pytest.raises(SampleError, match="weights_only"):
        decoded("pt", saved(io.StringIO))


def saved(value):
    import torch

    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_numpy_values_in_a_torch_file_need_the_switch(decoded):
    data = saved({"a": np.arange(2), "b": np.float32(3)})
    with pytest.raises(SampleError, match="allow_pickle=True"):
        decoded("pth", data)
    value = decoded("pth", data, allow_pickle=True)
    assert (value["a"].tolist(), value["b"]) == ([0, 1], 3)


def test_a_sparse_tensor_is_loaded_without_a_warning():
    import torch

    assert Codecs("rgb", {}).decoder("pth")(saved(torch.eye(3).to_sparse())).to_dense().equal(torch.eye(3))


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize(
    ("field", "name", "data", "value"),
    [("transcript", "text", "é".encode(), "é"), ("jsn.gz", "json", gzip.compress(b"[1]"), [1])],
)
def test_other_extensions_can_name_a_decoder(decoded, field, name, data, value, decode):
    assert decoded(field, data, decode=decode, decoders={field: name}) == value


def test_ten_members_are_read_as_webdataset_writes_them(decoded):
    from webdataset import tenbin

    arrays = [noise(5, 13), np.arange(8.0), np.ones((2, 0), np.float16), np.arange(3, dtype=np.int16)]
    data = bytes(tenbin.encode_buffer(arrays))
    assert decoded("ten", data) == data
    assert frozen(decoded("tb", data, decoders={"tb": "ten"})) == frozen(arrays)
    for broken in data[:10], data[:80], data[:130], data[1:]:
        with pytest.raises(SampleError, match="ten data"):
            decoded("ten", broken, decoders={"ten": "ten"})


@pytest.mark.parametrize("write", [np.lib.format.write_array_header_1_0, np.lib.format.write_array_header_2_0])
def test_an_array_that_overstates_its_size_is_damage_and_not_a_shortage(write):
    write(file := io.BytesIO(), {"descr": ">f8", "fortran_order": True, "shape": (1 << 25, 1 << 25)})
    with pytest.raises(ValueError, match="cut short"):
        Codecs("rgb", {}).decoder("npy")(file.getvalue())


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
