"""The dashboard: one HTML file that needs no server and no network.

The page is a small program, in templates/, that draws the data of `data.PageData` with Plotly.
"""

import base64
import gzip
import json
from collections.abc import Sequence
from importlib import resources

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs, get_plotlyjs_version  # type: ignore[import-untyped]

from mlassay.history.dashboard.data import PageData
from mlassay.history.findings import Analysis
from mlassay.history.review import Review
from mlassay.history.series import History

# They are joined in this order, and share one scope.
_SCRIPTS = [
    *("elements", "data", "state", "charts", "findings"),
    *("overview", "series", "compare", "tests", "main"),
]


def render_dashboard(history: History, analyses: Sequence[Analysis]) -> str:
    folder = resources.files("mlassay.history.dashboard") / "templates"
    templates = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    review = Review(history, analyses)
    data = PageData(review)
    parts = {f"chunk-{number}": _packed(_json(chunk)) for number, chunk in enumerate(data.chunks())}
    parts["index"] = _packed(_json(data.index()))
    return templates.from_string((folder / "dashboard.html").read_text("utf-8")).render(
        review=review,
        style=(folder / "dashboard.css").read_text("utf-8"),
        scripts=[(folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS],
        unpacker=(folder / "unpack.js").read_text("utf-8"),
        plotly=_packed(get_plotlyjs()),
        plotly_version=get_plotlyjs_version(),
        parts=parts,
    )


def _json(content: object) -> str:
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def _packed(text: str) -> str:
    """Browsers unpack gzip themselves. In base64, no one's text can end the script element."""
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()
