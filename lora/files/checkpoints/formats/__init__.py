"""The quantised formats of a checkpoint's weights.

A file here that has a list `FORMATS` adds them: `format.py` says what each must be able to do.
"""

import pkgutil
from importlib import import_module

from .format import Format
from .gguf_others import ANY_OTHER

_MODULES = [import_module(f"{__name__}.{x.name}") for x in pkgutil.iter_modules(__path__)]
KNOWN: list[Format] = [x for module in _MODULES for x in getattr(module, "FORMATS", ())]
KNOWN.append(ANY_OTHER)
# The formats that a float model can be quantised to, by the name that users give as a dtype.
TARGETS = {x.name.lower(): x for x in KNOWN if x.is_target}
