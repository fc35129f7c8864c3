"""Camera frames through Pillow, with a bound on the work that one file can ask for."""

import io

from PIL import Image

from omni_duplex.core.errors import Refused

# Pillow walks a file's segments in Python, a few reads for each. A camera's file has dozens.
_MAX_READS = 20_000
_MAX_SCANS = 200  # each scan of a progressive JPEG is a pass over the whole image
_DAMAGE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def invalid_image(fault: str) -> Refused:
    return Refused("invalid_image", f"An image in video_frames {fault}.", "video_frames")


class _MeteredFile(io.BytesIO):
    reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads += 1
        if self.reads > _MAX_READS:
            raise invalid_image("has thousands of segments; encode it again without them")
        return super().read(size)


def _open(data: bytes) -> Image.Image:
    try:
        image = Image.open(_MeteredFile(data), formats=["JPEG", "PNG"])
    except _DAMAGE:
        raise invalid_image("is not a usable JPEG or PNG file") from None
    if image.format != "PNG" and data.count(b"\xff\xda") > _MAX_SCANS:
        raise invalid_image(f"has over {_MAX_SCANS} scans")
    return image


def measure_image(data: bytes) -> tuple[int, int]:
    """Width and height, from the header. Metadata is inflated, so keep it off the event loop."""
    return _open(data).size


def decode_image(data: bytes) -> Image.Image:
    try:
        return _open(data).convert("RGB")
    except _DAMAGE as error:
        raise invalid_image(f"is damaged ({error})") from None
