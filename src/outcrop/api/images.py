"""Gives a prompt's images their positions. Nothing here decodes an image until its pixels are asked for."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from outcrop.api.prompt import packed
from outcrop.cache.identity import Tokens, position_ids
from outcrop.chat.prompt.template import RenderedPrompt
from outcrop.chat.tokenizer import Tokenizer
from outcrop.errors import ContextOverflowError, RequestError
from outcrop.files.gguf import content_identity
from outcrop.images import Image
from outcrop.models.vision.tower import Tile, Tower
from outcrop.runner.images import MAX_SPANS, ImageSpan, Pixels, digests

REMEMBERED_TILES = 4096


class ImagePlacer:
    """Remembers which tiles have been decoded without a fault. Any thread may call it."""

    def __init__(self, tower: Tower, tokenizer: Tokenizer, placeholder: int) -> None:
        self._tower = tower
        self._tokenizer = tokenizer
        self._placeholder = placeholder
        file = tower.layout.file
        self._identity = cache(lambda: f"{content_identity(file)} {sorted(_settings(file.metadata))}".encode())
        self._sound = OrderedDict[tuple[str, bytes], None]()
        self._lock = threading.Lock()

    def encode(self, prompt: RenderedPrompt, limit: int, image_tokens: int) -> tuple[list[int], list[ImageSpan]]:
        """The prompt's tokens, with placeholders where its images stand. Each image gets at most `image_tokens`."""
        first, pieces = prompt.split_at_images()
        tokens: list[int] = first.encode(self._tokenizer, limit).tolist()
        spans: list[ImageSpan] = []
        for image, text in pieces:
            self._add_image(image, image_tokens, tokens, spans)
            if len(spans) > MAX_SPANS:
                raise RequestError(f"The messages have over {MAX_SPANS:,} images or tiles of images. Send fewer.")
            try:
                room = max(limit - len(tokens), 0)
                tokens += self._tokenizer.encode_array(text.text, quoted=text.quoted, limit=room).tolist()
            except ContextOverflowError as error:
                raise ContextOverflowError(len(tokens) + error.prompt_tokens, limit) from None
        return tokens, spans

    def _add_image(self, image: Image, image_tokens: int, tokens: list[int], spans: list[ImageSpan]) -> None:
        framing = self._tower.frame(*image.size, image_tokens)
        all_pixels = cache(lambda: [np.asarray(tile) for tile in framing.cut(image.decode())])
        whole = self._identity() + image.digest + repr(framing.parts).encode()
        number = 0
        for part in framing.parts:
            if not isinstance(part, Tile):
                tokens += self._tokenizer.encode(part)
                continue
            digest = hashlib.sha256(whole + str(number).encode()).digest()
            spans.append(ImageSpan(len(tokens), *part, digest, partial(_pixels_of_tile, all_pixels, number)))
            tokens += [self._placeholder] * part.tokens
            number += 1

    def respell(
        self, tokens: Sequence[int], spans: Sequence[ImageSpan], realign: Callable[[Tokens], Tokens]
    ) -> tuple[Sequence[int], list[ImageSpan]]:
        """Lets `realign` change the text's tokens, which moves the images."""
        ids = realign(position_ids(tokens, digests(spans)))
        in_images = ids < 0
        starts = np.flatnonzero(in_images & ~np.roll(in_images, 1)).tolist()
        moved = [replace(span, start=start) for span, start in zip(spans, starts, strict=True)]
        return packed(np.where(in_images, np.int32(self._placeholder), ids)), moved

    def decode_new(self, spans: Sequence[ImageSpan], scope: str, is_stored: Callable[[ImageSpan], bool]) -> None:
        """Decodes now what has not been seen, so that a broken image fails at once and the engine need not wait."""
        for span in spans:
            key = scope, span.digest
            if key not in self._sound and not is_stored(span):
                span.pixels()
            with self._lock:
                self._sound[key] = None
                self._sound.move_to_end(key)
                if len(self._sound) > REMEMBERED_TILES:
                    self._sound.popitem(last=False)


def _pixels_of_tile(all_pixels: Callable[[], list[Pixels]], number: int) -> Pixels:
    return all_pixels()[number]


def _settings(metadata: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in metadata.items() if key.startswith("clip.")]
