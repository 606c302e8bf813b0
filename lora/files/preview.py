"""A preview image for a LoRA's metadata, without the prompt or workflow that may be inside it.

We copy only the parts of the file that are needed to show it. An image library would have to
compress the pixels again, and the command line does not depend on one.
"""

import re
from base64 import b64encode
from pathlib import Path

from ..core.errors import LoraError, in_file

PREVIEW_BYTES = 2_000_000  # Every loader reads the whole header, so the preview must be small.


def read_preview(path: Path) -> bytes:
    """Reads an image file, and checks that it can be a preview."""
    with in_file(str(path)), path.open("rb") as file:
        data_url(image := file.read(PREVIEW_BYTES + 1))
    return image


def data_url(image: bytes) -> str:
    """The cleaned image, as the text that ModelSpec stores."""
    if len(image) > PREVIEW_BYTES:
        raise LoraError(f"the preview must be under {PREVIEW_BYTES / 1e6:g} MB: make it smaller")
    if image.startswith(b"\x89PNG"):
        kind, clean = "png", _clean_png(image)
    elif image.startswith(b"\xff\xd8\xff"):
        kind, clean = "jpeg", _clean_jpeg(image)
    elif image.startswith(b"RIFF") and image[8:12] == b"WEBP":
        kind, clean = "webp", _clean_webp(image)
    else:
        raise LoraError("the preview must be a PNG, JPEG or WebP image")
    return f"data:image/{kind};base64,{b64encode(clean).decode()}"


def _clean_png(image: bytes) -> bytes:
    """A chunk has a length, a name, data and a checksum. Optional ones have a lowercase name."""
    for_display = (b"tRNS", b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"acTL", b"fcTL", b"fdAT")
    clean, start, name = bytearray(image[:8]), 8, b""
    while start < len(image) and name != b"IEND":
        end = start + 12 + int.from_bytes(image[start : start + 4], "big")
        name = image[start + 4 : start + 8]
        if name in for_display or not name[:1].islower():
            clean += image[start:end]
        start = end
    return bytes(clean)


def _clean_jpeg(image: bytes) -> bytes:
    """A segment has a marker, a length and data. The pixels lie between the segments."""
    # These are the comment and the application segments, except those that describe colours.
    private = {0xFE, *range(0xE1, 0xF0)} - {0xE2, 0xEE}
    marker, clean, start = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]"), bytearray(), 0
    while match := marker.search(image, start):
        if match[0] == b"\xff\xd9":  # The image ends here.
            return bytes(clean + image[start : match.end()])
        end = match.end() + int.from_bytes(image[match.end() : match.end() + 2], "big")
        clean += image[start : match.start() if match[0][1] in private else end]
        start = end
    return bytes(clean + image[start:])


def _clean_webp(image: bytes) -> bytes:
    """A chunk has a name, a length and data, which is padded to an even length."""
    for_display = (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ANIM", b"ANMF", b"ICCP")
    chunks, start = bytearray(), 12
    while start < len(image):
        length = int.from_bytes(image[start + 4 : start + 8], "little")
        end = start + 8 + length + length % 2
        if image[start : start + 4] in for_display:
            chunks += image[start:end]
        start = end
    if chunks.startswith(b"VP8X") and len(chunks) > 8:
        chunks[8] &= ~0b1100  # These two flags announce EXIF and XMP data.
    return b"RIFF" + (4 + len(chunks)).to_bytes(4, "little") + b"WEBP" + chunks
