"""Translates coordinates on a matplotlib axis back to the dates, categories or numbers that were plotted."""

import math
import re
from typing import Any

# As in "Time (s)" or "Time [s]".
UNIT = re.compile(r"\s\(([^()]+)\)\s*$|\[([^\[\]]+)\]\s*$")


class ChartAxis:
    def __init__(self, axis: Any) -> None:
        from matplotlib import category, dates, ticker

        self._axis = axis
        self._to_date = dates.num2date
        self._ticks = [float(tick) for tick in axis.get_majorticklocs()]
        formatter = axis.get_major_formatter()
        self._tick_labels = [str(label) for label in formatter.format_ticks(self._ticks)]
        self._has_named_ticks = not isinstance(formatter, (ticker.ScalarFormatter, ticker.LogFormatter))
        self._categories: dict[float, str] = {}
        self._scale = axis.get_scale()

        converter = axis.get_converter()
        # pandas plots a regular time series as numbered periods.
        self._has_periods = type(converter).__name__ == "PeriodConverter"
        date_converters = (dates.DateConverter, dates.ConciseDateConverter, dates._SwitchableDateConverter)
        if isinstance(converter, date_converters):
            self._scale = "datetime"
        elif isinstance(converter, category.StrCategoryConverter):
            self._scale = "categorical"
            self._categories = {position: name for name, position in axis.units._mapping.items()}

    def value(self, position: float) -> str | float | None:
        if not math.isfinite(position):
            return None
        if self._has_periods:
            from pandas import Period

            return str(Period(ordinal=int(position), freq=self._axis.freq).start_time.isoformat())
        if self._scale == "datetime":
            return str(self._to_date(position).replace(tzinfo=None).isoformat())
        return self._categories.get(position, position)

    def name_at(self, position: float) -> str:
        """The label of a bar or a box. One in a group stands beside its tick."""
        if self._scale == "datetime":
            return str(self.value(position))
        if self._has_named_ticks and self._ticks:
            tick, label = min(zip(self._ticks, self._tick_labels), key=lambda pair: abs(pair[0] - position))
            if abs(tick - position) <= 0.5 and label:
                return label
        return f"{position:.12g}"

    def caption(self, prefix: str) -> dict[str, Any]:
        label = self._axis.get_label_text()
        unit = UNIT.search(label)
        return {f"{prefix}_label": label or None, f"{prefix}_unit": (unit[1] or unit[2]) if unit else None}

    def graduation(self, prefix: str) -> dict[str, Any]:
        ticks = [self.value(tick) for tick in self._ticks] if self._scale == "datetime" else self._ticks
        return {
            f"{prefix}_scale": self._scale,
            f"{prefix}_ticks": ticks,
            f"{prefix}_tick_labels": self._tick_labels,
        }
