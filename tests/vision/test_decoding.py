"""What decoding a picture may cost, and who shares the result."""

import asyncio
import io
from unittest import mock

import pytest
from PIL import Image

from phalanx.errors import InvalidRequestError
from phalanx.formats import pictures
from phalanx.formats.chat_content import ImagePart
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.images.cutters import Cutters
from phalanx.scheduler.images.loader import ImageLoader
from phalanx.scheduler.images.side_files import find_side
from phalanx.scheduler.loading import load_model
from phalanx.scheduler.request import Limits, cache_scope
from tests.shard.models.checkpoints import edit_config
from tests.vision.pictures import noise, saved


def test_a_picture_is_decoded_in_proportion_to_what_the_model_sees(monkeypatch):
    monkeypatch.setattr(pictures, "_ALWAYS_DECODED_PIXELS", 200 * 200)
    turned = Image.Exif()
    turned[0x0112] = 6

    def decoded(size, seen_pixels, form="JPEG", **options):
        return pictures.read_picture(io.BytesIO(saved(noise(*size), form, **options)), seen_pixels).size

    assert decoded((200, 200), 1) == decoded((200, 200), 1, "PNG") == (200, 200)
    sizes = [decoded((800, 400), seen_pixels) for seen_pixels in (80_000, 79_999, 20_000, 5000)]
    assert sizes == [(800, 400), (400, 200), (200, 100), (100, 50)]
    assert decoded((400, 200), 5000, progressive=True, exif=turned) == (50, 100)
    for form, kind in (("PNG", "PNG"), ("WEBP", "WEBP"), ("GIF", "GIF"), ("JPEG", "progressive JPEG")):
        with pytest.raises(InvalidRequestError, match=f"at 401 by 200 pixels; a {kind} may have"):
            decoded((401, 200), 5000, form, progressive=True)


@pytest.mark.parametrize(("family", "pixels"), [("qwen", 28 * 28 * 600), ("idefics", 192**2), ("molmo", 12 * 336**2)])
def test_each_family_knows_how_much_it_sees(request, family, pixels):
    folder = request.getfixturevalue(family)
    assert find_side(edit_config(folder), ModelConfig(str(folder)), str(folder), None).seen_pixels == pixels


def test_tenants_share_neither_a_decoded_picture_nor_its_encoding(qwen):
    config, file = ModelConfig(str(qwen)), [ImagePart(saved(noise(60, 60)), "the picture")]

    async def load_for(*tenants):
        loader = ImageLoader(config, *load_model(config))
        try:
            return [(await loader.load(file, Limits(999, 9, frozenset()), cache_scope(name)))[0] for name in tenants]
        finally:
            await loader.close()

    with mock.patch.object(Cutters, "cut", autospec=True, side_effect=Cutters.cut) as cut:
        first, other, again = asyncio.run(load_for("a", "b", "a"))
    assert (again is first, cut.call_count) == (True, 2)
    # The ranks hold encoded rows by this key.
    assert other.pieces[0].key != first.pieces[0].key
