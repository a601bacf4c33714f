"""The dashboard, used in a real browser. Most tests share one page, since opening one is slow."""

import json
import re
import runpy
import subprocess
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from mlassay.bench.results import BenchmarkRun
from mlassay.ci.jobs import RESULTS_FOLDER, Part
from mlassay.cli.main import main
from mlassay.records import read_stored, write_stored
from perf_samples import WRONG_OUTPUT, stepped
from support import CHECKOUT, WRONG, write_case, write_config

pytestmark = pytest.mark.slow

MARKUP = '</script><img src=x onerror="document.title=1">&"'
BROWSER_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
PATIENCE_MS = 120_000
WIDE, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}
TUNED_UNET = {
    "view": "benchmark",
    "name": "models/unet",
    "source": "simulated_tuned · Simulated machine, 8 cores",
}


@pytest.fixture(scope="module")
def browser(chromium):
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)


@contextmanager
def opened(browser, history, **options):
    """Make the page and open it. It must raise no error, and ask for nothing but itself."""
    assert main(["history", "report", "--history", str(history)]) == 0
    page, troubles = browser.new_page(timezone_id="America/Los_Angeles", **options), []
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    its_own = ((history / "index.html").as_uri(), "blob:")  # A blob is a part that it unpacked.
    page.on("request", lambda asked: asked.url.startswith(its_own) or troubles.append(asked.url))
    page.goto((history / "index.html").as_uri())
    yield page
    page.close()
    assert troubles == []


@pytest.fixture(scope="module")
def simulated(browser, tmp_path_factory):
    write_history = runpy.run_path(str(CHECKOUT / "examples/simulated_history.py"))["write_history"]
    write_history(folder := tmp_path_factory.mktemp("history"), date(2026, 3, 31))
    with opened(browser, folder) as page:
        yield page


@pytest.fixture
def show(simulated):
    def show_view(size=WIDE, **state):
        simulated.set_viewport_size(size)
        simulated.wait_for_selector("#tabs a")
        drawn = """(hash) => new Promise((done) => {
            history.replaceState(null, "", "#elsewhere");
            addEventListener("hashchange", done, {once: true});
            location.hash = hash;
            scrollTo(0, 0);
        })"""
        simulated.evaluate(drawn, urlencode(state))
        return simulated

    return show_view


def chart_in(page, selector):
    """Return the first chart's frame and the text below it, once it is drawn."""
    chart = page.locator(f"{selector} .chart").first
    chart.scroll_into_view_if_needed()
    chart.locator(".cursor").wait_for()
    return chart.locator(".frame"), chart.locator(".readout")


def says(locator, *texts):
    shown = " ".join(locator.inner_text().split())
    assert [text for text in texts if text not in shown] == [], shown


def test_the_overview_names_all_that_needs_someone(show):
    page = show()
    says(page.locator("header"), "3 open regressions", "2 red tests", "1 unconfirmed", "2026-03-31")
    card = page.locator("#open .card").first
    says(card, "models/unet", "+14.", "Fitted level", "2026-03-20", "1.58 → 1.59", "Spills 0 → 96")
    expect(card.locator("a[href*='/compare/']")).to_have_count(1)
    says(page.locator("#red"), "ops/softmax", "compare: values differ", "2026-03-28")
    says(page.locator("#unconfirmed"), "models/clip", "2026-03-30")
    says(page.locator("#missing"), "models/minilm", "no longer timed after 2026-03-19")
    says(page.locator("#grown"), "models/vae_decoder", "4.5x")
    says(page.locator("#improvements"), "models/resnet", "2026-03-07")


def test_a_night_is_picked_by_pointer_or_keys_and_kept_in_the_address(show):
    page = show(**TUNED_UNET)
    frame, readout = chart_in(page, "#benchmark")
    frame.hover(position={"x": 55, "y": 100})
    says(readout, "2026-01-21", " ms", "compiler 1.1 ", "commit 5ba93c9db0")
    expect(readout.get_by_text("job")).to_have_attribute("href", re.compile("/actions/runs/1$"))
    page.locator("#benchmark .pills a").last.focus()
    for key in ("Tab", "End", *["ArrowLeft"] * 9):
        page.keyboard.press(key)
    says(readout, "2026-03-22", "run 2 of 2 that night, 09:00 UTC")
    assert "night=2026-03-22T09" in page.url


def test_filters_change_the_headline_and_the_pass_rates_and_survive_a_reload(show):
    page = show(view="tests")
    page.get_by_label("Config").select_option("simulated_default")
    page.get_by_label("Name").fill("ops/")
    page.reload()
    expect(page.locator("h1")).to_have_text("1 red test 1 stopped reporting")
    expect(page.get_by_label("Name")).to_have_value("ops/")
    expect(page.locator("#pass-rates .card")).to_have_count(1)
    says(chart_in(page, "#pass-rates")[1], "87.5%", "passed: 7, failed: 1")


def test_dragging_zooms_and_back_undoes_it(show):
    page = show(**TUNED_UNET, range="30")
    frame, _ = chart_in(page, "#benchmark")
    frame.drag_to(
        frame,
        source_position={"x": 700, "y": 99},
        target_position={"x": 1100, "y": 99},
        force=True,
        steps=4,
    )
    page.wait_for_url(re.compile(r"range=2026-03-1\d\.\.2026-03-2\d"))
    expect(page.get_by_label("From")).to_be_visible()
    frame, readout = chart_in(page, "#benchmark")
    frame.press("Home")
    says(readout, page.get_by_label("From").input_value())
    page.go_back()
    expect(page.get_by_label("Nights", exact=True)).to_have_value("30")


def test_configs_are_overlaid_with_their_ratios_for_any_metric(show):
    page = show(view="compare", name="models/unet")
    page.get_by_role("link", name="Dispatches").click()
    says(page.locator("#ratios", has_text="Dispatches"), "models/unet 1,120 1,390 1.24", "904 0.81")
    says(chart_in(page, ".overlay")[1], "1,120 · simulated_default", "904 · simulated_tuned")
    expect(page.locator(".overlay .chart").first.locator(".trace")).to_have_count(3)


def test_tests_are_listed_with_causes_and_odd_nights_are_marked(show):
    page = show(view="tests")
    says(page.locator("#flaky"), "ops/topk", "killed by SIGSEGV", "2026-03-26, 2026-02-20")
    says(page.locator("#expected"), "ops/resize", "compile: cannot legalize", "2026-01-21")
    says(page.locator("#fixed"), "ops/resize", "expected failure", "2026-02-26")
    says(page.locator("#gone"), "ops/einsum", "no longer tested after 2026-03-15", "failed")
    assert "einsum" not in page.locator("#red").inner_text()
    for night, told in {
        "2026-03-09": ["no rate", "unfinished: interrupted"],
        "2026-03-22": ["2 runs", "passed: 13"],
    }.items():
        page = show(view="tests", config="simulated_default", range=f"{night}..{night}")
        says(chart_in(page, "#pass-rates")[1], *told)


@pytest.mark.parametrize("view", ["overview", "charts", "compare", "tests", "benchmark"])
def test_every_view_fits_a_phone_with_readable_text(show, view):
    page = show(PHONE, **TUNED_UNET | {"view": view})
    if view == "overview":
        expect(page.locator("#open .size").first).to_be_in_viewport(ratio=1)
    chart_in(page, "#view")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    sizes = "(all) => all.map((one) => parseFloat(getComputedStyle(one).fontSize))"
    assert min(page.locator("body *:visible").evaluate_all(sizes)) >= 12


def test_a_tap_reads_a_night_and_names_stay_text(browser, add_nights, tmp_path):
    add_nights({MARKUP: stepped()}, config=MARKUP, version=MARKUP)
    add_nights({"new": [1]}, 39, **WRONG_OUTPUT)
    with opened(browser, tmp_path / "h", viewport=PHONE, has_touch=True, is_mobile=True) as page:
        page.get_by_role("link", name=MARKUP).tap()
        frame, readout = chart_in(page, "#benchmark")
        frame.tap(position={"x": 55, "y": 100})
        says(readout, "2026-03-01", MARKUP)
        assert page.title() == "mlassay: 1 open regression, 1 red test"
        expect(page.locator("img")).to_have_count(0)


def test_real_results_go_through_the_nightly_steps_to_the_page(browser, command, mlassay, tmp_path):
    """Twelve nights repeat one real run and one real benchmark. The last four are 50% slower."""
    write_case(tmp_path / "suite/right")
    write_case(tmp_path / "suite/wrong", WRONG)
    config = ["--config-files", write_config(tmp_path / "cpu.json")]
    tested = mlassay("run", "suite", "-n", "0", *config).results
    flags = ["--budget", "0.1", "--baselines", "none", "--results-file", "bench.json"]
    assert command("bench", "suite/right", *config, *flags).code == 0
    timed = read_stored(tmp_path / "bench.json", BenchmarkRun)
    subprocess.run(["git", "init", "--quiet", "--bare", "remote"], check=True)

    real_ms = timed.benchmarks[0].latency.median_ms
    for night in range(12):
        timed.benchmarks[0].samples_ms = [[real_ms * (1.5 if night >= 8 else 1)]]
        for check, run in {"tests": tested, "times": timed}.items():
            run.started = datetime(2026, 3, 1, tzinfo=UTC) + timedelta(night)
            write_stored(Part.of(f"night{night}", check).results, run)
    pushed = command(
        "github", "history", "--results", RESULTS_FOLDER, "--history=h", "--remote=remote"
    )
    assert pushed.code == 0, pushed.err
    checked = command("history", "check", "--history", "h", "--json")
    assert (checked.code, [one["date"] for one in json.loads(checked.out)]) == (1, ["2026-03-09"])

    with opened(browser, tmp_path / "h") as page:
        expect(page.locator("h1")).to_have_text("1 open regression 1 red test")
        says(page.locator("#open"), "right", "+50.0%", tested.records[0].stack.compiler_version)
        says(page.locator("#red"), "wrong", "compare: ")
        page.locator("#open a.name").click()
        says(page.locator("#benchmark .pills"), "Time", "Dispatches", "Binary size")
