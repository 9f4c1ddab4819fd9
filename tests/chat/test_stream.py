import random
from itertools import pairwise

import pytest

from outcrop.chat.stream import TextStream


def play(parts, stops=()):
    stream = TextStream(stops)
    return [*map(stream.feed, parts), stream.feed(b"", last=True)], stream.stopped_by


def test_the_start_of_a_stop_string_never_leaks():
    assert play([b"ok H", b"AL", b"T!", b"more"], ["HALT"]) == (["ok ", "", "", "", ""], "HALT")


def test_an_unfinished_match_is_given_back():
    assert play([b"ok H", b"A", b"T H"], ["HALT", ""]) == (["ok ", "", "HAT ", "H"], None)


def test_characters_stay_whole_and_bad_bytes_are_replaced():
    parts = [bytes([byte]) for byte in "🙂".encode() + b"\xff" + "中".encode()[:2]]
    assert play(parts)[0] == ["", "", "", "🙂", "\ufffd", "", "", "\ufffd"]


@pytest.mark.parametrize("seed", range(3))
def test_any_cutting_gives_what_reading_character_by_character_does(seed):
    rng = random.Random(seed)
    for _ in range(1000):
        data = b"".join(rng.choices([b"a", b"a", b"b", "é".encode(), "🙂".encode(), b"\xff", b"\xf0\x9f"], k=12))
        stops = ["".join(rng.choices("aabé🙂\ufffd", k=rng.randrange(1, 5))) for _ in range(rng.randrange(4))]
        text = data.decode(errors="replace")
        endings = ((n, stop) for n in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
        expected = next(((text[: n - len(s)], s) for n, s in endings if text[:n].endswith(s)), (text, None))
        cuts = [0, *sorted(rng.choices(range(len(data)), k=rng.randrange(30))), len(data)]
        pieces, stopped_by = play([data[a:b] for a, b in pairwise(cuts)], stops)
        assert ("".join(pieces), stopped_by) == expected
