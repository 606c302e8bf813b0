"""The one exception that bad input raises."""


class LoraError(ValueError):
    """Input that cannot be used. The message names the file, the layer and the cause."""

    def __init__(self, cause: str, *, file: str | None = None, layer: str | None = None) -> None:
        place = [file, None if layer is None else f"layer {layer}"]
        super().__init__(": ".join([*filter(None, place), cause]))
        self.cause, self.file, self.layer = cause, file, layer
