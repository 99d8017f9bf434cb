"""Interleaved rounds, and the table that they end in."""

import statistics
import sys
from collections import defaultdict
from typing import NamedTuple

# No row may be worse than in the release by more than noise, which is taken to be a tenth.
LEVEL_WITH_RELEASE = 0.9


def interleaved(rounds, contenders):
    """Calls each contender once a round, starting with a different one each time.

    A contender returns {figure: value}. The result has each figure's values, by (contender, figure).
    """
    values, order = defaultdict(list), list(contenders)
    for _ in range(rounds):
        for name in order:
            figures = contenders[name]()
            report(name, figures)
            for figure, value in figures.items():
                values[name, figure].append(value)
        order.append(order.pop(0))
    return dict(values)


def report(name, figures):
    print(f"  {name}: " + ", ".join(f"{key} {number(value)}" for key, value in figures.items()), file=sys.stderr)


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values):
    return f"{number(statistics.median(values))} ({number(min(values))}–{number(max(values))})"


class Ratio(NamedTuple):
    """How many times better `ours` is than `theirs`, round by round.

    `must` is the least that will do. Falling short of `aim` is no failure.
    """

    work: str
    ours: list
    other: str
    theirs: list
    must: float | None = None
    lower_is_better: bool = False
    aim: float | None = None

    @property
    def ratios(self):
        pairs = zip(self.ours, self.theirs, strict=True)
        return [theirs / ours if self.lower_is_better else ours / theirs for ours, theirs in pairs]

    @property
    def is_missed(self):
        return self.must is not None and statistics.median(self.ratios) < self.must

    def cells(self):
        target = ", ".join(
            f"{label}{least:.3g}" for label, least in (("", self.must), ("aim ", self.aim)) if least is not None
        )
        return self.work, spread(self.ours), f"{self.other}: {spread(self.theirs)}", spread(self.ratios), target


class Bound(NamedTuple):
    """A figure that has to stay at or under `most`."""

    work: str
    ours: list
    most: float | None = None

    @property
    def is_missed(self):
        return self.most is not None and statistics.median(self.ours) > self.most

    def cells(self):
        return self.work, spread(self.ours), "", "", "" if self.most is None else f"≤ {self.most:g}"


def table(rows):
    lines = [("Work", "Matchyard", "Beside", "Times better", "Target"), ("---",) * 5]
    lines += [(*row.cells()[:-1], row.cells()[-1] + (", **missed**" if row.is_missed else "")) for row in rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)
