"""Molmo: a view of the whole picture and then overlapping tiles, each through CLIP and pooled 2 by 2.

transformers has no code for it, and its config.json says nothing of the tower, whose sizes are read off its weights.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from phalanx.vision.side import Cut, ImageSide, Layer, Parts, PixelPiece, Pixels

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_PATCH, _PATCHES = 14, 24
"""The pixels along a patch, and the patches along a crop."""
_CROP, _CELLS, _PATCH_VALUES = _PATCH * _PATCHES, _PATCHES // 2, 3 * _PATCH**2
_WHITE = 65_535
"""Pictures are resized in floats, so pixels travel with 16 bits."""
_NO_PADDING, _ALL_PADDING, _SOME_PADDING = range(3)
_HEAD_SIZE, _NORM_EPS = 64, 1e-5
_BACKBONE = "model.vision_backbone."
_BLOCK = _BACKBONE + "image_vit.transformer.resblocks.{}."


class Molmo(ImageSide):
    placeholder, markup, patch_token = "<|image|>", "", "<im_patch>"
    adds_rows = leads = True
    tensors = r"^model\.vision_backbone\."
    chat_template = (
        "{% for message in messages %}{{ ' ' ~ message.role | capitalize ~ ': ' ~ message.content }}{% endfor %}"
        "{{ ' Assistant:' if add_generation_prompt }}"
    )

    def __init__(self, config: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        self._most_tiles = int(settings.get("max_crops", 12))
        self._margins = before, after = tuple(map(int, settings.get("overlap_margins", (4, 4))))
        self._stride = _PATCHES - before - after
        if self._most_tiles < 1 or before % 2 or after % 2 or min(before, after, self._stride - 1) < 0:
            raise ValueError("max_crops must be positive, and overlap_margins two small even numbers")
        if list(settings.get("base_image_input_size", [_CROP] * 2)) != [_CROP] * 2:
            raise ValueError(f"base_image_input_size must be {_CROP} by {_CROP}")

    def frame(self, text: str, is_chat: bool, has_images: bool, start_token: str) -> str:
        if not start_token or text.startswith(start_token):
            return text
        if has_images and not is_chat and "User:" not in text:
            text = f"User: {text} Assistant:"
        return start_token + " " * ((is_chat or has_images) and not text.startswith((" ", self.placeholder))) + text

    @property
    def seen_pixels(self) -> int:
        return self._most_tiles * _CROP**2

    def cut(self, picture: "Image") -> Cut:
        tiling, overlap = self._choose_tiling(picture.height, picture.width), sum(self._margins)
        rows, columns = (count * self._stride + overlap for count in tiling)
        canvas, padding = _fit(picture, rows, columns)
        crops, paddings, places = [_fit(picture, _PATCHES, _PATCHES)[0]], [], [np.arange(_CELLS**2)]
        for tile in itertools.product(*map(range, tiling)):
            window = tuple(slice(index * self._stride, index * self._stride + _PATCHES) for index in tile)
            down, across = map(self._kept_cells, tile, tiling)
            cells = _CELLS**2 + down[:, None] * (columns // 2) + across
            crops.append(canvas[window])
            paddings.append(padding[window])
            places.append(np.where((down[:, None] < 0) | (across < 0), -1, cells).ravel())
        # The model was trained with the whole view first among the crops, and last among their masks. So each crop
        # gets the next one's mask.
        paddings.append(np.full_like(paddings[0], _SOME_PADDING))
        pieces = [PixelPiece(np.dstack(both), own.tolist()) for *both, own in zip(crops, paddings, places, strict=True)]
        return Cut(self._write(_CELLS, _CELLS) + self._write(rows // 2, columns // 2), pieces)

    def load_tower(self, parts: Parts) -> Layer:
        import torch
        from torch.nn.functional import silu

        vit, hidden, neurons = (
            f"{_BACKBONE}image_vit.",
            self.config["hidden_size"],
            self.config["intermediate_size"] // 2,
        )
        depth = next(n for n in itertools.count() if not parts.shape(f"{_BLOCK.format(n)}ffn_norm.weight")) or 23
        block_neurons, width = parts.shape(f"{_BLOCK.format(0)}feed_forward.w1.weight") or (4096, 1024)
        embed = parts.linear(f"{vit}patch_embedding", width, _PATCH_VALUES, has_bias=False)
        first = parts.tensor(f"{vit}class_embedding", width)
        positions = parts.tensor(f"{vit}positional_embedding", 1 + _PATCHES**2, width)
        norm = _layer_norm(parts, f"{vit}pre_ln", width)
        # The features are those of the second block from the end, and of the ninth.
        blocks = [_block(parts, _BLOCK.format(n), width, block_neurons) for n in range(depth - 1)]
        parts.skip(_BLOCK.format(depth - 1))
        paddings = parts.tensor(f"{_BACKBONE}pad_embed", 2, 2 * width)
        paddings = torch.cat([torch.zeros_like(paddings[:1]), paddings])
        pool = _attention(parts, f"{_BACKBONE}image_pooling_2d.", width, 2 * width)
        gate, up = (parts.linear(f"{_BACKBONE}image_projector.{name}", neurons, width, False) for name in ("w1", "w3"))
        down = parts.linear(f"{_BACKBONE}image_projector.w2", hidden, neurons, has_bias=False)
        mean, std = self.settings.get("image_mean", _MEAN), self.settings.get("image_std", _STD)

        def encode(crop: "Tensor") -> "Tensor":
            pixels, padding = crop.flatten(0, 1).split([_PATCH_VALUES, 1], 1)
            pixels = parts.normalize(pixels.unflatten(1, (-1, 3)) / _WHITE, mean, std, axis=2).flatten(1)
            states = [norm(torch.cat([first[None], embed(pixels)]) + positions)[None]]
            for block in blocks:
                states.append(block(states[-1]))
            features = torch.cat([states[-1], states[-8]], 2)[0, 1:] + paddings[padding[:, 0].long()]
            cells = features.view(_CELLS, 2, _CELLS, 2, -1).transpose(1, 2).reshape(_CELLS**2, 4, -1)
            pooled = pool(cells.mean(1, keepdim=True), cells)[:, 0]
            return down(silu(gate(pooled)) * up(pooled))

        return encode

    def largest_piece(self, max_tokens: int) -> tuple[int, ...]:
        return _PATCHES, _PATCHES, _PATCH_VALUES + 1

    def _choose_tiling(self, height: int, width: int) -> tuple[int, int]:
        """The smallest that holds the picture at its own size, or else the one that shrinks it least."""
        counts = range(1, self._most_tiles + 1)
        tilings = [(rows, total // rows) for total in counts for rows in counts if total % rows == 0]
        inner = np.array([height, width], np.float32) - _PATCH * sum(self._margins)
        with np.errstate(divide="ignore"):
            scales = (np.array(tilings, np.float32) * (_PATCH * self._stride) / inner).min(1)
        return tilings[np.where(scales < 1, np.inf, scales).argmin() if scales.max() >= 1 else scales.argmax()]

    def _kept_cells(self, index: int, count: int) -> Pixels:
        """Along one axis, where each of a tile's cells lies in the picture, or -1 if a neighbour covers it."""
        cells, (before, after) = np.arange(_CELLS), self._margins
        is_kept = ((cells >= before // 2) | (index == 0)) & ((cells < _CELLS - after // 2) | (index == count - 1))
        return np.where(is_kept, index * self._stride // 2 + cells, -1)

    def _write(self, rows: int, columns: int) -> str:
        return "<im_start>" + (self.patch_token * columns + "<im_col>") * rows + "<im_end>"


def _fit(picture: "Image", rows: int, columns: int) -> tuple[Pixels, Pixels]:
    """Centres the picture on a black canvas of patches. Returns them, and how much of each is padding."""
    from PIL.Image import Resampling

    # In float32, as in training: it decides whether a side comes out one pixel short.
    given, canvas = np.array(picture.size[::-1], np.float32), np.array([rows, columns], np.float32) * _PATCH
    height, width = (max(int(side), 1) for side in given * (canvas / given).min())
    top, left = (rows * _PATCH - height) // 2, (columns * _PATCH - width) // 2
    planes = np.zeros((rows * _PATCH, columns * _PATCH, 4), np.uint16)
    inside = planes[top : top + height, left : left + width]
    for colour in range(3):
        resized = picture.getchannel(colour).convert("F").resize((width, height), Resampling.BILINEAR)
        inside[..., colour] = (np.asarray(resized).clip(0, 255) * (_WHITE / 255)).round()
    inside[..., 3] = 1
    patches = planes.reshape(rows, _PATCH, columns, _PATCH, 4).swapaxes(1, 2).reshape(rows, columns, -1, 4)
    covered = patches[..., 3]
    padding = np.select([covered.all(2), covered.any(2)], [_NO_PADDING, _SOME_PADDING], _ALL_PADDING)
    return patches[..., :3].reshape(rows, columns, -1), padding.astype(np.uint16)


def _layer_norm(parts: Parts, name: str, width: int) -> Layer:
    from torch.nn.functional import layer_norm

    weight, bias = (parts.tensor(f"{name}.{kind}", width) for kind in ("weight", "bias"))
    return lambda x: layer_norm(x, [width], weight, bias, _NORM_EPS)


def _attention(parts: Parts, prefix: str, width: int, inputs: int) -> Callable[["Tensor", "Tensor"], "Tensor"]:
    query, key, value = (parts.linear(f"{prefix}w{letter}", width, inputs) for letter in "qkv")
    out = parts.linear(f"{prefix}wo", width, width)

    def attend(asking: "Tensor", seen: "Tensor") -> "Tensor":
        heads = (x.unflatten(2, (-1, _HEAD_SIZE)).transpose(1, 2) for x in (query(asking), key(seen), value(seen)))
        return out(parts.attend(*heads).transpose(1, 2).flatten(2))

    return attend


def _block(parts: Parts, prefix: str, width: int, neurons: int) -> Layer:
    attention_norm, mlp_norm = (_layer_norm(parts, prefix + name, width) for name in ("attention_norm", "ffn_norm"))
    attend = _attention(parts, f"{prefix}attention.", width, width)
    up = parts.linear(f"{prefix}feed_forward.w1", neurons, width)
    down = parts.linear(f"{prefix}feed_forward.w2", width, neurons)

    def run(x: "Tensor") -> "Tensor":
        x = x + attend(normed := attention_norm(x), normed)
        raised = up(mlp_norm(x))
        return x + down(raised * (1.702 * raised).sigmoid())

    return run
