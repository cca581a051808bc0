"""Renders report blocks as one self-contained HTML file, with no scripts or external resources."""

import io
import warnings
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from dragoman.analysis.reports.blocks import (
    Heading,
    HighlightedCell,
    NumericCell,
    Paragraph,
    Plot,
    ReportBlock,
    escape_control_characters,
)

FIGURE_SIZE_INCHES = (8.5, 4)
MATPLOTLIB_RC_PARAMS = {
    "text.parse_math": False,  # Dollar signs in user text are literal.
    "text.usetex": False,
    "svg.fonttype": "none",  # The browser's fonts cover more writing systems than matplotlib's.
    "svg.hashsalt": "dragoman",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "sans-serif"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def render_html_report(blocks: Sequence[ReportBlock]) -> str:
    """Return the HTML of `blocks`, whose first must be the title. All text is escaped."""
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_template_value,
    )
    environment.filters["data_uri"] = _render_data_uri
    environment.tests["instance_of"] = isinstance
    environment.globals.update(
        Heading=Heading,
        Paragraph=Paragraph,
        Plot=Plot,
        HighlightedCell=HighlightedCell,
        NumericCell=NumericCell,
    )
    template = (files(__package__) / "report.html").read_text("utf-8")
    return environment.from_string(template).render(blocks=blocks)


def _escape_template_value(value: object) -> object:
    # Not `isinstance`: a macro's result is a subclass of `str` that must stay marked as HTML.
    return escape_control_characters(value) if type(value) is str else value


def _render_data_uri(plot: Plot) -> str:
    """Render `plot` for an <img>, in which an SVG can neither run scripts nor restyle the page."""
    svg = io.BytesIO()
    with rc_context(MATPLOTLIB_RC_PARAMS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(figsize=FIGURE_SIZE_INCHES, layout="constrained")
        plot.draw(figure)
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + b64encode(svg.getvalue()).decode()
