"""The expert frames that lie in KV pages and state buffers which no sequence is using."""

from collections.abc import Collection, Iterable, Sequence

from outcrop.experts.tiers import Tiers
from outcrop.memory.vacancies import Unit, Vacancy


class ExtraFrames:
    """Knows which pages and state buffers are unused, and decides which vacancies the tiers have.

    The tiers never have a vacancy that overlaps anything in use. Its frames enter service empty, so each expert that
    comes to lie there has a copy in RAM, unless the plan reads from the disk anyway. Giving them back loses nothing.
    Only the runner's thread may call it, between steps.
    """

    def __init__(self, tiers: Tiers, vacancies: Sequence[Vacancy], limit: int) -> None:
        """It takes at most `limit` of the vacancies at a time, and prefers the first."""
        self.available: list[Vacancy] = []  # `take_available` would add these.
        self._tiers = tiers
        self._all = vacancies
        self._limit = limit
        self._unused: dict[Unit, set[int]] = {unit: set() for unit in Unit}

    @property
    def wants_room(self) -> bool:
        return len(self._tiers.vacancies) + len(self.available) < self._limit

    def mark_unused(self, unit: Unit, numbers: Collection[int]) -> None:
        self._unused[unit].update(numbers)
        self._find_available()

    def mark_used(self, unit: Unit, numbers: Collection[int]) -> list[Vacancy]:
        """Returns the vacancies that the caller must now `give_back`."""
        self._unused[unit].difference_update(numbers)
        needed = [each for each in self._tiers.vacancies if not self._is_unused(each)]
        self.available = list(filter(self._is_unused, self.available))
        return needed

    def _is_unused(self, vacancy: Vacancy) -> bool:
        return self._unused[vacancy.unit].issuperset(vacancy.numbers)

    def _find_available(self) -> None:
        held = set(self._tiers.vacancies)
        unused = [each for each in self._all if each not in held and self._is_unused(each)]
        self.available = unused[: self._limit - len(held)]

    def take_available(self) -> None:
        self._tiers.set_vacancies([*self._tiers.vacancies, *self.available])
        self.available = []

    def give_back(self, needed: Sequence[Vacancy]) -> None:
        """Attention may read past a sequence's end, where an expert's bytes could be NaNs. So they are zeroed."""
        tiers = self._tiers
        tiers.set_vacancies([each for each in tiers.vacancies if each not in needed])
        frames = [
            range(frame.address, frame.address + layer.nbytes)
            for vacancy in needed
            for frame, layer in zip(vacancy.frames, tiers.layers, strict=True)
        ]
        tiers.device.zero(_joined(frames))
        self._find_available()


def _joined(spans: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for span in sorted(spans, key=lambda each: each.start):
        if joined and joined[-1].stop == span.start:
            joined[-1] = range(joined[-1].start, span.stop)
        else:
            joined.append(span)
    return joined
