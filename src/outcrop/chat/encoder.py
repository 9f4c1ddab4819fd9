"""Encodes plain text a piece at a time, so that memory stays small and a text that is too long is noticed early."""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Container, Iterator, Sequence

import tokenizers

# The library takes up to 500 bytes of RAM for each character that it is given at once.
PIECE_LENGTH = 16 << 10  # A text is cut at the first break after this many characters.
MAX_PIECE_LENGTH = 80 << 10  # A piece that has no break by then is cut all the same.
RECENT_LENGTH = 8 << 20  # The ids of this many characters are remembered, in about 20 MB.
PIECE_OVERHEAD = 100  # Each piece counts as so many characters more.

# Every family's pattern splits before a space that follows a word, and between a letter or digit and most punctuation.
# The letters are ASCII, kana, Han and Hangul, which NFC leaves alone. An apostrophe can belong to the word before it.
_LETTER = "[0-9A-Za-z\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3]"
_PUNCTUATION = '[\t\n\r!"#$%&()*+,./:;<=>?@\\[\\\\\\]^_`{|}~\u3001\u3002\uff0c-]'
_BREAK = re.compile(rf"(?<=\S) |(?<={_LETTER}){_PUNCTUATION}")
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON and argv can carry half of a pair.


class PlainEncoder:
    """Turns text without special tokens into ids. Any thread may call it.

    It owns the ids of recent pieces, since a conversation's next turn repeats nearly all of them. `joined` holds the
    pairs of neighbouring characters that a token can span although they look like a break.
    """

    def __init__(self, model: tokenizers.Tokenizer, joined: Container[str] = ()) -> None:
        self.model = model
        self._joined = joined
        self._recent = OrderedDict[str, "array[int]"]()
        self._lock = threading.Lock()
        self.remembered = 0  # These are characters, and never more than `RECENT_LENGTH`.

    def pieces(self, text: str) -> Iterator[str]:
        """Their ids together are the whole text's, unless it goes on for 65,536 characters without a break."""
        start = 0
        while start < len(text):
            end = self._end_of_piece(text, start)
            yield text[start:end]
            start = end

    def _end_of_piece(self, text: str, start: int) -> int:
        for found in _BREAK.finditer(text, start + PIECE_LENGTH, start + MAX_PIECE_LENGTH):
            place = found.start()
            if text[place - 1 : place + 1] not in self._joined:
                return place
        return start + MAX_PIECE_LENGTH

    def encode(self, pieces: Sequence[str]) -> dict[str, "array[int]"]:
        """The ids of each piece. They are shared, and must not be changed."""
        with self._lock:
            encoded = {piece: self._recent[piece] for piece in pieces if piece in self._recent}
        new = list(set(pieces) - encoded.keys())
        if new:
            valid = [_SURROGATE.sub("\ufffd", piece) for piece in new]
            encodings = self.model.encode_batch_fast(valid)  # This releases the GIL, which `encode` does not.
            for piece, encoding in zip(new, encodings, strict=True):
                encoded[piece] = array("i", encoding.ids)
        self._remember(encoded)
        return encoded

    def _remember(self, encoded: dict[str, "array[int]"]) -> None:
        with self._lock:
            for piece, ids in encoded.items():
                if piece not in self._recent:
                    self._recent[piece] = ids
                    self.remembered += len(piece) + PIECE_OVERHEAD
                self._recent.move_to_end(piece)
            while self.remembered > RECENT_LENGTH:
                oldest, _ = self._recent.popitem(last=False)
                self.remembered -= len(oldest) + PIECE_OVERHEAD
