"""ComfyUI's IMAGE as the bytes of a file."""

from io import BytesIO

from torch import Tensor

_LONGEST_SIDE = 512


def thumbnail(images: Tensor) -> bytes:
    """A small JPEG of the first of (batch, height, width, channels), whose values are 0 to 1."""
    from PIL import Image  # ComfyUI has it

    pixels = (255 * images[0].float().clamp(0, 1)).round().byte().cpu().squeeze(-1).numpy()
    image, file = Image.fromarray(pixels).convert("RGB"), BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file, "JPEG", quality=90)
    return file.getvalue()
