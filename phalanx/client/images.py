"""Makes the contract's images from Python values."""

import os
from pathlib import Path
from typing import Any

from phalanx.errors import InvalidRequestError, first_line
from phalanx.protos import inference_pb2 as pb


def image_message(source: Any, where: str) -> pb.Image:
    """A string is always a URL, for the server to judge. So a message from a stranger cannot name a file of ours."""
    if isinstance(source, pb.Image):
        return source
    if isinstance(source, str):
        return pb.Image(url=source)
    if isinstance(source, bytes | bytearray | memoryview):
        return pb.Image(data=bytes(source))
    if not (isinstance(source, os.PathLike) or hasattr(source, "getexif") or hasattr(source, "__array_interface__")):
        raise InvalidRequestError(
            f"The image at {where} is of type {type(source).__name__}; give bytes, a Path, a URL or a Pillow image."
        )
    try:
        return pb.Image(data=Path(source).read_bytes() if isinstance(source, os.PathLike) else _write(source))
    except (OSError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"The image at {where} cannot be read: {first_line(error)}.") from None


def list_images(given: Any) -> list[pb.Image]:
    """From one image, or a list of them."""
    listed = given if isinstance(given, list | tuple) else [given]
    return [image_message(source, f"images[{index}]") for index, source in enumerate(listed)]


def _write(picture: Any) -> bytes:
    from PIL import Image

    from phalanx.formats.pictures import write_picture

    return write_picture(picture if isinstance(picture, Image.Image) else Image.fromarray(picture))
