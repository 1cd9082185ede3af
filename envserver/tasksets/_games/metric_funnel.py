"""Generates a product funnel's daily figures, with anomalies planted in them.

The margins keep the stated rule and the planted rows in exact agreement. Noise moves a value at most 11% from its
baseline, a near miss at most 18%, and an anomaly at least 31%. A metric is disturbed at most once per weekday, so no
median is.
"""

import random
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise
from typing import Literal, NamedTuple

Direction = Literal["spike", "drop"]
Kinds = Literal["rate_spike", "mixed"]
Density = Literal["low", "medium", "high"]

THRESHOLD = 0.25
SOURCES = ("organic_visits", "paid_visits", "email_visits")
STEPS = ("visits", "product_views", "carts", "checkouts", "purchases")
RATES = ("view_rate", "cart_rate", "checkout_rate", "purchase_rate")

_DAYS = 35
_ANOMALIES = {"low": 2, "medium": 3, "high": 4}
_NEAR_MISSES = {"low": 0, "medium": 3, "high": 6}
_FACTORS = {"spike": (1.45, 1.7), "drop": (0.45, 0.62)}
_NOISE = 0.05


class Anomaly(NamedTuple):
    date: str
    metric: str
    direction: Direction


@dataclass(frozen=True)
class Scenario:
    seed: int
    kinds: Kinds
    density: Density

    def dates(self) -> list[date]:
        first = date(2025, 1, 1) + timedelta(self._random("dates").randrange(365))
        return [first + timedelta(day) for day in range(_DAYS)]

    def anomalies(self) -> list[Anomaly]:
        dates = self.dates()
        return sorted(Anomaly(str(dates[day]), metric, way) for (metric, day), way in self._planted().items() if way)

    def figures(self) -> dict[str, list[float]]:
        """Generate each metric's value for each day. Counts are whole, and each rate is the ratio of two of them."""
        generator, planted = self._random("figures"), self._planted()

        def wobble(metric: str, day: int) -> float:
            if (metric, day) in planted and not planted[metric, day]:
                return generator.choice((0.88, 1.12))
            direction = planted.get((metric, day))
            return generator.uniform(1 - _NOISE, 1 + _NOISE) * generator.uniform(*_FACTORS.get(direction or "", (1, 1)))

        figures: dict[str, list[float]] = {}
        for source in SOURCES:
            level, weekend = generator.uniform(20_000, 90_000), generator.uniform(0.55, 1.5)
            figures[source] = [
                round(level * (weekend if when.weekday() >= 5 else 1) * wobble(source, day))
                for day, when in enumerate(self.dates())
            ]
        figures["visits"] = [sum(visits) for visits in zip(*figures.values(), strict=True)]
        for rate, (before, after) in zip(RATES, pairwise(STEPS), strict=True):
            usual = generator.uniform(0.3, 0.55)
            figures[after] = [round(count * usual * wobble(rate, day)) for day, count in enumerate(figures[before])]
            figures[rate] = [
                round(part / whole, 4) for part, whole in zip(figures[after], figures[before], strict=True)
            ]
        return figures

    def _planted(self) -> dict[tuple[str, int], Direction | None]:
        """Choose the metrics and days to disturb. A near miss has no direction."""
        generator, planted = self._random("anomalies"), dict[tuple[str, int], Direction | None]()

        def plant(metrics: tuple[str, ...], direction: Direction | None) -> None:
            taken = {(metric, day % 7) for metric, day in planted}
            free = [(metric, day) for metric in metrics for day in range(_DAYS) if (metric, day % 7) not in taken]
            planted[generator.choice(free)] = direction

        for metrics in (RATES, SOURCES, RATES + SOURCES, RATES + SOURCES)[: _ANOMALIES[self.density]]:
            if self.kinds == "rate_spike":
                plant(RATES, "spike")
            else:
                plant(metrics, "spike" if generator.random() < 0.5 else "drop")
        for _ in range(_NEAR_MISSES[self.density]):
            plant(RATES + SOURCES, None)
        return planted

    def _random(self, purpose: str) -> random.Random:
        return random.Random(f"{self.seed} {purpose}")
