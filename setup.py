"""Builds the kernels. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "webloader.kernels._native",
    sources=sorted(glob("webloader/kernels/*.c")),
    depends=sorted(glob("webloader/kernels/*.h")),
    # A fused multiply-add would round the resize's weights differently on each processor.
    extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off", "-fvisibility=hidden"],
    py_limited_api=True,  # so one wheel serves every Python from 3.11 on
    optional=True,  # without a compiler the install succeeds, and Python does the same work
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
