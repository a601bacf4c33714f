"""A regression and benchmark suite for ML compilers.

`__init__.pyi` lists the public names. They are imported on first use, so that the command starts
quickly.

PYTEST_DONT_REWRITE: `mlassay run` imports this package before pytest starts.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
