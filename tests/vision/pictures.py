"""Pictures for tests, all drawn from a seed."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def noise(width, height, seed=0):
    """Coarse blotches with a fine grain, in integers alone, so that every machine makes the same."""
    random = np.random.RandomState(seed)
    blotches = random.randint(0, 200, (height // 23 + 1, width // 23 + 1, 3)).repeat(23, 0).repeat(23, 1)
    return Image.fromarray((blotches[:height, :width] + random.randint(0, 56, (height, width, 3))).astype(np.uint8))


def drawing(width, height, colour="red", shape="ellipse", text="", ground="white"):
    picture = Image.new("RGB", (width, height), ground)
    pen, side = ImageDraw.Draw(picture), min(width, height)
    box = [(width - 0.8 * side) / 2, (height - 0.8 * side) / 2, (width + 0.8 * side) / 2, (height + 0.8 * side) / 2]
    if text:
        pen.text((width / 2, height / 2), text, colour, ImageFont.load_default(side // 2), anchor="mm")
    else:
        getattr(pen, shape)(box, colour)
    return picture


def saved(picture, form="PNG", **options):
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    """A conversation of one turn. A part that is not text is a picture, or its file's bytes."""
    files = [part if isinstance(part, str | bytes) else saved(part) for part in parts]
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image_url", "image_url": {"url": data_url(p)}}
        for p in files
    ]
    return [{"role": "user", "content": content}]
