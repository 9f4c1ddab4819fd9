"""The images in one sequence: where they stand, and their embeddings while its prompt is read."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from outcrop.kernels import structs
from outcrop.kernels.args import constant, record

MAX_SPANS = constant("MAX_GRIDS")

Pixels = NDArray[np.uint8]  # [line, column, colour]
Embeddings = NDArray[np.float32]  # [token, the model's width]


@dataclass(frozen=True)
class ImageSpan:
    """The positions that one tile of an image fills. Text stands before and after each."""

    start: int
    rows: int
    cols: int
    digest: bytes  # It names all that the embeddings depend on.
    pixels: Callable[[], Pixels] = field(compare=False)  # It may decode the image, and raise `RequestError`.

    @property
    def tokens(self) -> int:
        return self.rows * self.cols

    @property
    def end(self) -> int:
        return self.start + self.tokens


def digests(spans: Sequence[ImageSpan]) -> dict[range, bytes]:
    """The spans in the form that the prompt cache takes."""
    return {range(span.start, span.end): span.digest for span in spans}


class SequenceImages:
    """Owns the embeddings of those spans that have yet to go through the model. Only the engine's thread uses it."""

    def __init__(self, spans: Sequence[ImageSpan] = (), two_way: bool = False) -> None:
        """The spans are in order. With `two_way`, a step must read each up to its end."""
        self.spans = spans
        self.embeddings: dict[bytes, Embeddings] = {}  # The keys are the spans' digests.
        self.grids = _grids(spans)
        self._two_way = two_way
        self._ends = [span.end for span in spans]

    def between(self, start: int, end: int) -> list[ImageSpan]:
        """The spans that have some of these positions."""
        return [span for span in self.spans[bisect_right(self._ends, start) :] if span.start < end]

    def next_to_encode(self, position: int) -> ImageSpan | None:
        """The first span that reaches beyond the position and has no embeddings."""
        later = self.spans[bisect_right(self._ends, position) :]
        return next((span for span in later if span.digest not in self.embeddings), None)

    def whole_count(self, start: int, count: int) -> int:
        """How many tokens a step should take in place of `count`. It is more only for a span that comes first."""
        end = start + count
        split = self.between(end, end) if self._two_way and count else None
        if not split:
            return count
        return (split[0].start if split[0].start > start else split[0].end) - start


def _grids(spans: Sequence[ImageSpan]) -> NDArray[np.void]:
    """With three axes, an image takes only as many rotary positions as its longer side has tokens."""
    grids = []
    saved = 0
    for span in spans:
        rotary = span.start - saved
        side = max(span.rows, span.cols)
        place = {"start": span.start, "tokens": span.tokens, "cols": span.cols}
        grids.append(record(structs.ImageGrid, **place, rotary=rotary, next_rotary=rotary + side))
        saved += span.tokens - side
    return np.array(grids, structs.ImageGrid.dtype)


NO_IMAGES = SequenceImages()
