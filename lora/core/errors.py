"""The one exception that bad input raises."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from .notes import FrontEnd, with_remedy


class LoraError(ValueError):
    """Input that cannot be used. The message names the file, the layer and the cause.

    `code` is a key of `REMEDIES`, for an error whose remedy depends on the front end.
    """

    def __init__(
        self,
        cause: str,
        *,
        file: str | None = None,
        layer: str | None = None,
        code: str | None = None,
    ) -> None:
        self.cause, self.file, self.layer, self.code = cause, file, layer, code
        super().__init__(self.message("python"))

    def message(self, front_end: FrontEnd) -> str:
        place = [self.file, None if self.layer is None else f"layer {self.layer}"]
        return with_remedy(": ".join([*filter(None, place), self.cause]), self.code, front_end)


@contextmanager
def in_file(name: str) -> Iterator[None]:
    """Adds this file's name to the errors that are raised inside, also to those of the system."""
    try:
        yield
    except LoraError as error:
        file = error.file or name
        raise LoraError(error.cause, file=file, layer=error.layer, code=error.code) from error
    except FileNotFoundError as error:  # The missing part may be a folder, which `name` lacks.
        raise LoraError(f"{error.strerror} ({error.filename})", file=name) from error
    except OSError as error:
        raise LoraError(error.strerror or str(error), file=name) from error


def explain(error: Exception, front_end: FrontEnd = "cli") -> str:
    """One line that tells the user about any error, also an unexpected one."""
    if isinstance(error, LoraError):
        return error.message(front_end)
    if isinstance(error, OSError):
        return str(error)
    # Torch has no class for a failed allocation on the CPU.
    if isinstance(error, MemoryError) or re.search("out of memory|alloc.* memory", str(error)):
        return "there is not enough memory for this job"
    first_line = str(error).partition("\n")[0]
    return f"an unexpected error, which is a fault of ours: {type(error).__name__}: {first_line}"
