"""The one exception that bad input raises."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class LoraError(ValueError):
    """Input that cannot be used. The message names the file, the layer and the cause."""

    def __init__(self, cause: str, *, file: str | None = None, layer: str | None = None) -> None:
        place = [file, None if layer is None else f"layer {layer}"]
        super().__init__(": ".join([*filter(None, place), cause]))
        self.cause, self.file, self.layer = cause, file, layer


@contextmanager
def in_file(name: str) -> Iterator[None]:
    """Gives this file's name to the errors inside, the system's among them."""
    try:
        yield
    except LoraError as error:
        raise LoraError(error.cause, file=error.file or name, layer=error.layer) from error
    except FileNotFoundError as error:  # the fault may be in the folder, which `name` lacks
        raise LoraError(f"{error.strerror} ({error.filename})", file=name) from error
    except OSError as error:
        raise LoraError(error.strerror or str(error), file=name) from error


def explain(error: Exception) -> str:
    """One line for a user on any error, the unforeseen ones too."""
    if isinstance(error, LoraError | OSError):
        return str(error)
    # Torch has no class for a failed allocation on the CPU.
    if isinstance(error, MemoryError) or re.search("out of memory|alloc.* memory", str(error)):
        return "there is not enough memory for this job"
    first_line = str(error).partition("\n")[0]
    return f"an unforeseen error, which is a fault of ours: {type(error).__name__}: {first_line}"
