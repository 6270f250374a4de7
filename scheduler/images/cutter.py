"""The process that decodes pictures and cuts them up, one at a time. Whatever a file does to it harms nothing else."""

import base64
import hashlib
import io
import json
import socket
import sys
import warnings
from urllib.parse import unquote_to_bytes

from phalanx.errors import InvalidRequestError, first_line
from phalanx.host.frames import frame, read_frames
from phalanx.host.processes import bind_to_parent

START, FILE, DATA_URL = range(3)
"""Frames to the process. START has the arguments of `open_side`."""
PIXELS, CUT, REFUSAL = range(3)
"""From it: each piece's pixels and then the rest of the cut in JSON, or else the rest of a sentence about the image."""


def main() -> None:
    bind_to_parent()
    sys.modules["torch"] = None  # type: ignore[assignment]
    # Pillow's warnings quote a file's metadata.
    warnings.simplefilter("ignore")
    import numpy as np
    from PIL import Image

    from phalanx.formats.pictures import read_picture
    from phalanx.vision import open_side

    wire = socket.socket(fileno=int(sys.argv[1]))
    frames = read_frames(wire.makefile("rb"))
    side = open_side(*json.loads(next(frames).payload))
    # This imports transformers, which the first request should not wait for.
    side.cut(Image.new("RGB", (64, 64)))
    for kind, _, payload in frames:
        try:
            file = io.BytesIO(payload if kind == FILE else _read_data_url(payload))
            cut = side.cut(read_picture(file, side.seen_pixels))
        except (InvalidRequestError, ValueError, MemoryError) as error:
            said = str(error) if isinstance(error, InvalidRequestError) else f"is refused: {first_line(error)}"
            wire.sendall(frame(REFUSAL, said.encode(errors="replace")))
            continue
        pieces = []
        for piece in cut.pieces:
            np.save(saved := io.BytesIO(), np.ascontiguousarray(piece.pixels))
            wire.sendall(frame(PIXELS, saved.getvalue()))
            pieces.append((hashlib.sha256(saved.getbuffer()).hexdigest(), list(piece.places)))
        wire.sendall(frame(CUT, json.dumps([cut.text, pieces, cut.grid]).encode()))


def _read_data_url(url: bytes) -> bytes:
    """Its media type is ignored, since clients write image/jpeg for anything."""
    header, comma, data = url.partition(b",")
    if not comma or not header.lower().endswith(b";base64"):
        raise InvalidRequestError("has a data: URL that does not begin like data:image/png;base64,")
    try:
        return base64.b64decode(unquote_to_bytes(data) + b"==", altchars=b"-_")
    except ValueError:
        raise InvalidRequestError("has a data: URL that is not valid base64") from None


if __name__ == "__main__":
    main()
