"""The dashboard, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from mlassay.records import write_stored
from perf_samples import WRONG_OUTPUT, benchmark, noisy, run_of, stepped

MARKUP = '<img src=x onerror="document.title=1">&"'
BROWSER_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
# Uses the page as a reader would, and leaves what it saw where --dump-dom prints it.
VISITOR = """<script>
const visible = (selector) => [...document.querySelectorAll(selector)].filter(
  (item) => item.getBoundingClientRect().width > 0);
const charts = () => visible("#times figure").map((f) => [f.dataset.model, f.dataset.config]);
function choose(name, value) {
  const select = document.querySelector(`select[name=${name}]`);
  select.value = value;
  select.dispatchEvent(new Event("change", {bubbles: true}));
  return {charts: charts(), sections: visible("section").map((section) => section.id)};
}
const seen = {
  title: document.title,
  all: choose("config", ""),
  drawn: [".band", ".values", ".marker.open", ".spike"].map((s) => visible(`#times ${s}`).length),
  passRates: visible("#pass-rates .values").length,
  captions: visible("#times figcaption b").map((caption) => caption.innerText),
  images: document.images.length,
  requests: performance.getEntriesByType("resource").length,
};
document.querySelector("#regressions a").click();
seen.linked = document.querySelector(":target").dataset.model;
seen.byConfig = choose("config", "gpu");
seen.byBoth = choose("model", "vae");
choose("config", "");
seen.byModel = choose("model", "unet");
document.body.textContent = JSON.stringify(seen);
</script>"""


@pytest.fixture
def chromium():
    if path := shutil.which("chromium") or shutil.which("chromium-browser"):
        return path
    if os.environ.get("MLASSAY_REQUIRE_BROWSER") == "1":
        pytest.fail("MLASSAY_REQUIRE_BROWSER is set, but chromium is not on PATH")
    pytest.skip("chromium is not on PATH")


def visit(chromium, page):
    page.write_text(page.read_text().replace("</body>", f"{VISITOR}</body>"))
    profile = f"--user-data-dir={page.parent / 'profile'}"
    # The sandbox starts neither as root, nor for any user on Ubuntu 24.04.
    argv = [chromium, *BROWSER_FLAGS, "--no-sandbox", profile, "--dump-dom", page.as_uri()]
    done = subprocess.run(argv, capture_output=True, text=True, check=True, timeout=200)
    seen = re.search(r"<body>(\{.*\})", done.stdout)
    assert seen, f"the visit did not finish:\n{done.stderr}"
    return json.loads(html.unescape(seen[1]))


def test_a_reader_sees_regressions_first_and_can_filter(chromium, command, add_nights, tmp_path):
    spiky = noisy(50, 40)
    spiky[10] *= 2
    add_nights({MARKUP: noisy(5, 40), "unet": noisy(9, 40), "vae": spiky})
    add_nights({"unet": stepped()}, config="gpu")
    write_stored(tmp_path / "red.json", run_of(benchmark("vae", **WRONG_OUTPUT), night=40))
    command("history", "add", "--history", "h", "red.json")
    assert command("history", "report", "--history", "h", "-o", "site").code == 0

    seen = visit(chromium, tmp_path / "site/index.html")
    assert seen["title"] == "mlassay: 1 open regression in 4 series"
    assert seen["all"]["sections"] == ["regressions", "failing", "times", "pass-rates"]
    assert seen["all"]["charts"][0] == ["unet", "gpu"]
    assert (seen["drawn"], seen["passRates"], seen["linked"]) == ([4, 4, 1, 1], 2, "unet")
    assert MARKUP in seen["captions"]
    assert seen["images"] == seen["requests"] == 0
    assert seen["byConfig"]["charts"] == [["unet", "gpu"]]
    assert seen["byBoth"] == {"charts": [], "sections": ["pass-rates"]}
    assert seen["byModel"]["charts"] == [["unet", "gpu"], ["unet", "cpu"]]


def test_one_night_is_enough_for_a_page_that_refers_to_nothing(command, add_nights, tmp_path):
    add_nights({"unet": [100]})
    assert command("history", "report", "--history", "h").code == 0
    page = (tmp_path / "h/index.html").read_text()
    assert "100.0 ms on 2026-03-01" in page
    assert not re.search(r"https?:|src=|url\(", page)
