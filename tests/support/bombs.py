"""Small shards whose members claim, or inflate to, a great size."""

import gzip

from helpers import encoded, noise, tar_bytes, write_tar


def write_bombs(folder):
    """Shards that would cost far more memory than there is, with the limit that stops each."""
    from helpers import patched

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
