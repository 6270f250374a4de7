"""Picture files as people save them, brought to upright RGB. The scheduler's own process never opens one."""

import contextlib
import io
from typing import BinaryIO

from PIL import Image, ImageOps, UnidentifiedImageError

from phalanx.errors import InvalidRequestError, first_line

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS, MAX_SIDE = 128_000_000, 65_535
_ALWAYS_DECODED_PIXELS = 1 << 25
"""An 8K screen. Decoding and cutting take about 13 bytes a pixel."""


def read_picture(file: BinaryIO, seen_pixels: int) -> Image.Image:
    """The first frame, for a model that sees at most that many pixels of it.

    An error's message is the rest of a sentence about the picture.
    """
    limits = f"the limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} along a side"
    try:
        picture = Image.open(file, formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS or max(picture.size) > MAX_SIDE:
            raise InvalidRequestError(f"is too large, at {picture.width:,} by {picture.height:,} pixels; {limits}")
        _bound_decoding(picture, seen_pixels)
        picture.load()
    except InvalidRequestError:
        raise
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"is too large, like a decompression bomb; {limits}") from None
    except UnidentifiedImageError:
        raise InvalidRequestError("is not a PNG, JPEG, WebP or GIF file, or its header is damaged") from None
    except Exception as error:
        raise InvalidRequestError(f"is damaged: {first_line(error):.100}") from None
    return flatten(picture)


def _bound_decoding(picture: Image.Image, seen_pixels: int) -> None:
    """A small file can hold a huge picture. Only a JPEG can be decoded at a smaller size, so others are refused."""
    pixels, most = picture.width * picture.height, max(_ALWAYS_DECODED_PIXELS, 4 * seen_pixels)
    if pixels <= most:
        return
    is_jpeg = picture.format in ("JPEG", "MPO")
    # A progressive JPEG's coefficients are all held at once, which takes up to half the memory of decoding it whole.
    if not is_jpeg or (picture.info.get("progressive") and pixels > 2 * most):
        kind, most = ("progressive JPEG", 2 * most) if is_jpeg else (str(picture.format), most)
        raise InvalidRequestError(
            f"is too large, at {picture.width:,} by {picture.height:,} pixels; a {kind} may have {most:,}, so scale it "
            "down or send a baseline JPEG"
        )
    scale = next(scale for scale in (8, 4, 2) if pixels >= seen_pixels * scale**2)
    picture.draft(None, (picture.width // scale, picture.height // scale))


def flatten(picture: Image.Image) -> Image.Image:
    """Turned as its EXIF data says, and over white where it is transparent. It may change the picture it is given."""
    # Cameras write EXIF data that Pillow cannot write back, which it tries to once it has turned the picture.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I;16"):
        # convert would clip every shade to white.
        picture = picture.convert("I").point(lambda shade: shade / 257 + 0.5).convert("L")
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    white, picture = (
        Image.new("RGB", picture.size, "white"),
        picture if picture.mode == "RGBA" else picture.convert("RGBA"),
    )
    white.paste(picture, mask=picture)
    return white


def write_picture(picture: Image.Image) -> bytes:
    """A file from which `read_picture` gets the same pixels as `flatten` would."""
    # One that has only been opened is still its file, which for a photograph is a tenth the size of a PNG.
    is_unread = getattr(picture, "tile", None) and picture.format in (*FORMATS, "MPO") and picture.tell() == 0
    if is_unread and (file := getattr(picture, "fp", None)) and not getattr(picture, "decoderconfig", None):
        file.seek(0)
        return bytes(file.read())
    flatten(picture.copy()).save(saved := io.BytesIO(), "PNG", compress_level=1, exif=b"", icc_profile=None)
    return saved.getvalue()
