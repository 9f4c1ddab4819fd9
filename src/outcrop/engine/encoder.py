"""Gets the embeddings of a sequence's images: from the disk if it has them, and otherwise from the vision tower."""

import numpy as np

from outcrop.cache.disk import EmbeddingStore
from outcrop.cache.identity import media_ids
from outcrop.engine.sequence import Sequence
from outcrop.errors import OutcropError
from outcrop.runner.work import Encode, Limits, Result


class ImageEncoder:
    """Holds no state of its own. Only the engine's thread may call it."""

    def __init__(self, store: EmbeddingStore | None, limits: Limits) -> None:
        self._store = store
        self._width = limits.images.width if limits.images else 0

    def next(self, sequence: Sequence) -> Encode | None:
        """Returns None once every image that the sequence has yet to read has its embeddings."""
        images = sequence.images
        request = sequence.request
        while span := images.next_to_encode(sequence.memory.length):
            stored = None
            if self._store and request.cache_prompt:
                stored = self._store.read(media_ids(span.digest, span.tokens), request.scope, self._width)
            if stored is None:
                return Encode(span, span.pixels())
            images.embeddings[span.digest] = stored
        return None

    def finish(self, sequence: Sequence, work: Encode, result: Result) -> None:
        embeddings = result.embeddings
        assert embeddings is not None
        if not np.isfinite(embeddings).all():
            raise OutcropError("The vision tower's output is not a number. Download its file again, or use --kv f32.")
        span = work.span
        request = sequence.request
        sequence.images.embeddings[span.digest] = embeddings
        if self._store and request.cache_prompt:
            self._store.write(media_ids(span.digest, span.tokens), request.scope, embeddings)
