import random
from itertools import pairwise

import pytest

from outcrop.chat.answer.stops import TextStream


def play(parts, stops=()):
    stream = TextStream(stops)
    return [*map(stream.feed, parts), stream.feed("", last=True)], stream.stopped_by


def test_the_start_of_a_stop_string_never_leaks():
    assert play(["ok H", "AL", "T!", "more"], ["HALT"]) == (["ok ", "", "", "", ""], "HALT")


def test_an_unfinished_match_is_given_back():
    assert play(["ok H", "A", "T H"], ["HALT", ""]) == (["ok ", "", "HAT ", "H"], None)


@pytest.mark.parametrize("seed", range(3))
def test_any_cutting_gives_what_reading_character_by_character_does(seed):
    rng = random.Random(seed)
    for _ in range(1000):
        text = "".join(rng.choices("aabé🙂", k=12))
        stops = ["".join(rng.choices("aabé🙂", k=rng.randrange(1, 5))) for _ in range(rng.randrange(4))]
        endings = ((n, stop) for n in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
        expected = next(((text[: n - len(s)], s) for n, s in endings if text[:n].endswith(s)), (text, None))
        cuts = [0, *sorted(rng.choices(range(len(text)), k=rng.randrange(30))), len(text)]
        pieces, stopped_by = play([text[a:b] for a, b in pairwise(cuts)], stops)
        assert ("".join(pieces), stopped_by) == expected
