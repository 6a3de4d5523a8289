"""Feed PyTorch from tar shards. Each name is imported when it is first used, so workers load only what they run."""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("ray")  # which needs its extra
