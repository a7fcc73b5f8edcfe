"""Words the figures as Markdown tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.model import Line, Row, Side, Unit
from bench.results import Results, RowResult, SideResult


def number(value: float) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def _with_unit(value: float, unit: Unit) -> str:
    return number(value) + {"msg/s": "/s", "%": "%"}.get(unit, f" {unit}")


@dataclass(frozen=True)
class Outcome:
    """One table line, with what was measured for it."""

    row: Row
    line: Line
    result: RowResult

    def _of(self, side: Side | None) -> SideResult | None:
        return self.result.get(side.label) if side else None

    @property
    def sides(self) -> list[SideResult]:
        return [found for side in (self.line.ours, self.line.peer) if (found := self._of(side))]

    def _value(self, side: Side | None) -> float | None:
        measured = self._of(side)
        figure = measured.figures.get(self.line.figure) if measured else None
        return figure.median if figure else None

    @property
    def times_better(self) -> float | None:
        ours, peer = self._value(self.line.ours), self._value(self.line.peer)
        if not ours or not peer:
            return None
        return ours / peer if self.line.unit == "msg/s" else peer / ours

    def _figure(self, side: Side) -> str:
        measured, value = self._of(side), self._value(side)
        if measured is None or value is None:
            return "**failed**" if measured and measured.error else "not run"
        remarks = [measured.note] if measured.note else []
        if measured.runs < 3:
            remarks.append("one run" if measured.runs == 1 else "two runs")
        return _with_unit(value, self.line.unit) + (f" ({'; '.join(remarks)})" if remarks else "")

    def _broker_cpu(self) -> str:
        if self.line.unit != "msg/s" or not all(side.cpu_us for side in self.sides):
            return ""
        totals = (sum(side.cpu_us.values()) - side.cpu_us["generator"] for side in self.sides)
        return " against ".join(map(number, totals)) + " us"

    def cells(self, latest_date: str) -> dict[str, str]:
        line, ratio = self.line, self.times_better
        dates = dict.fromkeys(side.date for side in self.sides)
        return {
            "Row": f"`{self.row.name}`" if line is self.row.lines[0] else "",
            "Workload": line.title,
            "Keepwhile": self._figure(line.ours),
            "Peer": line.peer.label if line.peer else "",
            "Its figure": self._figure(line.peer) if line.peer else "",
            "Ratio": f"{number(ratio)}x" if ratio else "",
            "CPU per message": self._broker_cpu(),
            "Measured": "" if set(dates) == {latest_date} else ", the peer ".join(dates),
        }


def outcomes(rows: Iterable[Row], results: Results) -> list[Outcome]:
    """Those lines of the rows for which any side has been run."""
    found = (Outcome(row, line, results.get(row.name, {})) for row in rows for line in row.lines)
    return [outcome for outcome in found if outcome.sides]


def _latest_date(results: Results) -> str:
    return max(side.date for row in results.values() for side in row.values())


def _table(lines: Sequence[dict[str, str]]) -> str:
    """Leaves out the columns that would be empty."""
    if not lines:
        return "These rows have no recorded figures."
    head = [name for name in lines[0] if any(line[name] for line in lines)]
    body = ([line[name].replace("|", "\\|") for name in head] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *body])


def figures_table(shown: Iterable[Outcome], results: Results, without: Sequence[str] = ()) -> str:
    lines = (outcome.cells(_latest_date(results)) for outcome in shown)
    return _table([line | dict.fromkeys(without, "") for line in lines])


def _spread(row: Row, side: Side, measured: SideResult) -> str:
    if measured.error:
        return f"failed: {measured.error}"
    line = next(line for line in row.lines if side in (line.ours, line.peer))
    figure = measured.figures[line.figure]
    return f"{number(figure.low)} to {_with_unit(figure.high, line.unit)}"


def details_table(rows: Iterable[Row], results: Results) -> str:
    return _table(
        [
            {
                "Row": row.name,
                "Side": side.label,
                "Range": _spread(row, side, measured),
                "CPU per message, us": ", ".join(
                    f"{role} {number(us)}" for role, us in measured.cpu_us.items() if us
                ),
            }
            for row in rows
            for side in row.sides
            if (measured := results.get(row.name, {}).get(side.label))
        ]
    )


def conditions(shown: Iterable[Outcome], results: Results) -> str:
    """When, where and with what the lines were measured: a sentence for each date and machine."""
    brokers: dict[tuple[str, str], set[str]] = {}
    for outcome in shown:
        for side in outcome.sides:
            brokers.setdefault((side.date, side.machine), set()).add(side.broker)
    sentences = []
    for (date, machine), names in sorted(brokers.items(), reverse=True):
        is_latest = date == _latest_date(results)
        when = f"Measured on {date}," if is_latest else f"Figures dated {date} were measured"
        sentences.append(f"{when} on {machine}, with {', '.join(sorted(names - {''}))}.")
    return "\n".join(sentences)
