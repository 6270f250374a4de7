"""Puts each image's tokens where its placeholder is."""

from collections.abc import Sequence

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.image import Image, PlacedImage
from phalanx.scheduler.request import Illustrated
from phalanx.scheduler.text.tokenizer import Tokenizer


def place_images(token_ids: Sequence[int], images: Sequence[Image], tokenizer: Tokenizer) -> Illustrated:
    side = tokenizer.image_side
    assert side
    (placeholder,), token_ids = tokenizer.encode(side.placeholder, add_special_tokens=False), list(token_ids)
    if side.leads and placeholder not in token_ids:
        first = int(token_ids[:1] == [tokenizer.backend.token_to_id(tokenizer.start_token)])
        token_ids[first:first] = [placeholder] * len(images)
    if (found := token_ids.count(placeholder)) != len(images):
        raise InvalidRequestError(
            f"The prompt has {len(images):,} images and {found:,} of the token {side.placeholder}, which stands for "
            f"one. Write {side.markup or side.placeholder} for each image of a plain prompt."
        )
    whole, placed, start = list[int](), [], 0
    for image in images:
        end = token_ids.index(placeholder, start)
        whole += token_ids[start:end]
        placed.append(PlacedImage(len(whole), image))
        whole += image.token_ids
        start = end + 1
    return Illustrated(whole + token_ids[start:], tuple(placed))
