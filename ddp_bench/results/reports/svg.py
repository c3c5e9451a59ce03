"""Drawing one small plot as SVG, the same whatever the user's matplotlib settings are."""

import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ddp_bench.results.reports import escape

INK = "#1c2430"
GREY = "#687385"
BLUE = "#2563c9"
ORANGE = "#d9730d"
COLOURS = (BLUE, ORANGE, "#178a6b", "#9350b8")
THEMED = {  # the page's variable for each colour, which follows a dark theme
    INK: "var(--ink)",
    GREY: "var(--grey)",
    BLUE: "var(--blue)",
    ORANGE: "var(--orange)",
    "#ffffff": "var(--card)",
    "#c5ccd6": "var(--axis)",
    "#e8ebf0": "var(--line)",
}
_STYLE = {
    "text.parse_math": False,  # a $ in a dataset's name is a dollar sign
    "svg.fonttype": "none",  # text stays text: smaller, faster, and in any script
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": "#c5ccd6",
    "axes.labelcolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "grid.color": "#e8ebf0",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handlelength": 1.4,
    "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.4,
}


@dataclass(frozen=True)
class Plot:
    """One plot of a report: its title, and the function that draws it."""

    title: str
    subject: str
    emulated: bool
    draw: Callable[[Axes], None]

    def svg(self) -> str:
        """A whole SVG file."""
        text = io.StringIO()
        with matplotlib.rc_context(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw them
            matplotlib.rcdefaults()
            style: Any = _STYLE | {"svg.hashsalt": ascii(self.title + self.subject)}
            matplotlib.rcParams.update(style)
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            self._figure().savefig(text, format="svg", metadata=metadata)
        svg = text.getvalue()
        svg = svg[svg.index("<svg") :]
        svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # these ids would repeat within a page
        return re.sub(r"'DejaVu Sans',[^;\"]*sans-serif", "system-ui, sans-serif", svg)

    def _figure(self) -> Figure:
        # Fixed margins: a layout engine would draw everything twice.
        figure = Figure(figsize=(4.6, 3.4))
        axes = figure.add_axes((0.15, 0.25, 0.82, 0.58))
        subject = escape.line(self.subject)
        subject = subject if len(subject) <= 64 else f"…{subject[-63:]}"
        figure.text(0.02, 0.94, self.title, size=10.5, weight="bold")
        figure.text(0.02, 0.885, subject, size=8, color=GREY)
        if self.emulated:
            figure.text(0.97, 0.94, "emulated", color=ORANGE, weight="bold", ha="right")
        self.draw(axes)
        # Fixed label positions spare matplotlib measuring every tick label again.
        axes.xaxis.set_label_coords(0.5, -0.115)
        axes.yaxis.set_label_coords(-0.135, 0.5)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="lower center", ncols=3, borderaxespad=0.1)
        return figure
