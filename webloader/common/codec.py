"""Plain values as bytes. Lists come back as tuples, and any file name survives."""

from typing import Any

import msgpack


def to_msgpack(value: Any) -> bytes:
    encoded: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return encoded


def from_msgpack(encoded: Any) -> Any:
    return msgpack.unpackb(encoded, use_list=False, strict_map_key=False, unicode_errors="surrogatepass")
