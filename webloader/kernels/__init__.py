"""The compiled loops over bytes, if this install has them.

A kernel gives its result or gives up. Its caller then takes the Python path, which gives the same result or the error.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

# "off" leaves everything to Python, and "portable" does without AVX2.
_CHOICE = os.environ.get("WEBLOADER_KERNELS")

if TYPE_CHECKING:
    from . import _native as native
else:
    try:
        from . import _native as native
    except ImportError:  # it was installed without a C compiler
        native = None

# "avx2" or "portable". Where it is None, `native` must not be called.
instructions: str | None = None
if native is not None and _CHOICE != "off":
    instructions = native.choose_instructions(_CHOICE == "portable")
