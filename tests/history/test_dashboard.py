"""The dashboard, used in a real browser. Most tests share one page, since opening one is slow."""

import json
import re
import runpy
import subprocess
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from functools import partial
from itertools import product
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from mlassay.bench.results import BenchmarkRun
from mlassay.ci.jobs import RESULTS_FOLDER, Part
from mlassay.cli.main import main
from mlassay.history.store import Header, HistoryEntry, add_entry
from mlassay.metrics import COMPILE_TIME
from mlassay.records import Extent, Outcome, read_stored, write_stored
from perf_samples import FIRST_NIGHT, WRONG_OUTPUT, noisy, stepped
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
UNET = {"view": "benchmark", "name": "unet", "source": "cpu · cpu host"}
LAYER = "sdxl/layers/convolution_2x320x128x128_320x320x3x3_stride1_padding1_channels_last"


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


def awkward_rows(night, config):
    """Forty nights from 1 March, with all that could mislead a reader."""
    slower = {"cpu": 1, "gpu": 0.5}[config] * noisy(1, 40, 0.003)[night]
    yield {"name": "unet", "ms": 100 * slower * (1.2 if night >= 10 else 1)}
    if config == "gpu":
        return
    yield {"name": "digits", "ms": 12.3449 if night else 9.5, "metrics": {COMPILE_TIME.name: 12.34}}
    for layer in range(30 + 10 * (night >= 15)):  # The ten that join are far slower.
        ms = slower * (1 if layer < 30 else 1000) * (1.21 if night >= 30 and layer < 20 else 1)
        yield {"name": f"{LAYER}_{layer}", "ms": ms}
    passed = {"outcome": Outcome.PASSED, "extent": Extent.VERIFIED}
    yield {"name": "ops/grown", **passed, "error": 1e-5 if night < 35 else 9e-5}
    yield {"name": "ops/unchecked", **passed, "extent": Extent.RAN_UNCHECKED}
    yield {"name": "ops/surprise", **passed, "outcome": Outcome.UNEXPECTED_PASS}
    yield {"name": "ops/flaky", **passed, "outcome": Outcome.FLAKY, "cause": "run: crash"}
    for name, earlier in {"ops/changed": "run: crash", "ops/paused": "compare: off"}.items():
        outcome = Outcome.SKIPPED if (name, night) == ("ops/paused", 37) else Outcome.FAILED
        yield {"name": name, "outcome": outcome, "cause": earlier if night < 35 else "compare: off"}


@pytest.fixture(scope="module")
def awkward(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    for night, config in product(range(40), ("cpu", "gpu")):
        rows = list(awkward_rows(night, config))
        header = Header(
            file_format="mlassay_history_v1",
            kind="benchmarks",
            time=FIRST_NIGHT + timedelta(night),
            rows=len(rows),
            config=config,
            machine=f"{config} host",
            tested_commit=f"night{night}",
            job_url=f"https://example.org/actions/runs/{night}",
        )
        add_entry(folder, HistoryEntry(header, rows))
    with opened(browser, folder) as page:
        yield page


def show_view(page, size=WIDE, **state):
    page.set_viewport_size(size)
    page.wait_for_selector("#tabs a")
    drawn = """(hash) => new Promise((done) => {
        history.replaceState(null, "", "#elsewhere");
        addEventListener("hashchange", done, {once: true});
        location.hash = hash;
        scrollTo(0, 0);
    })"""
    page.evaluate(drawn, urlencode(state))
    return page


@pytest.fixture
def show(simulated):
    return partial(show_view, simulated)


@pytest.fixture
def show_awkward(awkward):
    return partial(show_view, awkward)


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

        # A finger is wider than a night, so a tap near a shift means that shift.
        night_width = (frame.bounding_box()["width"] - 64) / 40
        frame.tap(position={"x": 54 + 30 * night_width + 9, "y": 100})
        says(readout, "2026-03-31")
        page.locator("#benchmark").get_by_label("Night before").tap()
        says(readout, "2026-03-30")


@pytest.mark.parametrize(
    ("filters", "told"),
    [
        ({"search": "unet", "metric": "compile_cpu_seconds"}, "never measured"),
        ({"search": "ops/grown"}, "1 grown error"),
    ],
)
def test_the_headline_is_green_only_for_what_was_judged_and_is_well(show_awkward, filters, told):
    page = show_awkward(**filters)
    says(page.locator("h1"), told)
    assert page.locator("h1 .green").count() == 0


def test_an_unexpected_pass_is_no_pass(show_awkward):
    page = show_awkward(view="tests", search="ops/surprise")
    says(chart_in(page, "#pass-rates")[1], ": 0.0%", "unexpected pass: 1")


def test_a_test_that_ran_unchecked_is_not_counted_as_verified(show_awkward):
    says(show_awkward().locator(".tiles"), "2 of 6 tests verified")
    page = show_awkward(view="tests", search="ops/unchecked")
    says(page.locator("h1"), "1 ran unchecked")
    says(page.locator("#unchecked"), "ops/unchecked")
    assert page.locator("h1 .green, #unchecked .green").count() == 0


def test_a_click_holds_a_night_on_the_way_to_its_commit(show_awkward):
    page = show_awkward(view="charts", search="unet")
    frame, readout = chart_in(page, "#charts")
    box = frame.bounding_box()
    page.mouse.click(box["x"] + 55, box["y"] + 60)
    page.mouse.move(box["x"] + 300, box["y"] + 150, steps=3)
    says(readout, "2026-03-01", "commit night0")
    assert "night=2026-03-01" in page.url
    page.keyboard.press("Escape")
    page.mouse.move(box["x"] + box["width"] - 11, box["y"] + 60)
    says(readout, "2026-04-09")


@pytest.mark.parametrize(("name", "since"), [("changed", "2026-04-05"), ("paused", "2026-03-01")])
def test_since_belongs_to_the_cause_beside_it_and_outlasts_a_skip(show_awkward, name, since):
    page = show_awkward(search=f"ops/{name}")
    says(page.locator("#red"), f"compare: off {since}")


def test_the_chosen_nights_hold_for_a_regressed_benchmark(show_awkward):
    page = show_awkward(**UNET, range="14")
    frame, readout = chart_in(page, "#benchmark")
    frame.press("Home")
    says(readout, "2026-03-27")
    says(page.locator("#benchmark"), "began on 2026-03-11")


def test_the_flaky_list_keeps_to_the_chosen_nights(show_awkward):
    page = show_awkward(view="tests", range="14")
    says(page.locator("#flaky"), "2026-04-06 and 10 more")
    page = show_awkward(view="tests", range="2026-03-02..2026-03-03")
    says(page.locator("#flaky"), "2026-03-03, 2026-03-02")


def test_typing_one_date_leaves_the_other(show_awkward):
    page = show_awkward(range="2026-03-10..2026-04-01")
    page.get_by_label("To", exact=True).press_sequentially("03202026")
    assert page.get_by_label("From").input_value() == "2026-03-10"
    assert "range=2026-03-10..2026-03-20" in page.url


@pytest.mark.parametrize("narrowed", [{"config": "cpu"}, {"machine": "cpu host"}])
def test_a_filter_still_leaves_something_to_compare_with(show_awkward, narrowed):
    says(show_awkward(view="compare", **narrowed).locator("#view"), "unet", "0.50")


def test_an_empty_view_says_why(show_awkward):
    page = show_awkward(view="charts", config="gpu", shown="compile_cpu_seconds")
    says(page.locator("#view"), "Compile CPU time was never measured", "config gpu")


def test_zooming_and_back_keep_the_readers_place(show_awkward):
    page = show_awkward(view="charts")
    page.locator("#charts .more").click()
    card = "#charts .card:nth-child(20)"
    box = chart_in(page, card)[0].bounding_box()

    def is_in_place():
        top = page.evaluate(f"document.querySelector('{card} .frame')?.getBoundingClientRect().y")
        return top == pytest.approx(box["y"], abs=25)

    page.mouse.move(box["x"] + 100, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + 250, box["y"] + 60, steps=3)
    page.mouse.up()
    expect(page.get_by_label("From")).to_be_visible()
    assert is_in_place()
    page.locator(f"{card} a.name").click()
    page.wait_for_selector("#benchmark")
    assert page.evaluate("scrollY") == 0
    page.go_back()
    page.wait_for_selector("#charts")
    assert is_in_place()


def test_the_keyboard_keeps_its_focus_after_a_choice(show_awkward):
    page = show_awkward()
    for name, then in {"Charts": "#charts", "Compile CPU time": "h2:has-text('Compile')"}.items():
        page.get_by_role("link", name=name).press("Enter")
        page.wait_for_selector(then)
        assert page.evaluate("document.activeElement.textContent") == name


@pytest.mark.parametrize(("metric", "told"), [("ms", "12.34 ms"), (COMPILE_TIME.name, "12.34 s")])
def test_a_figure_is_the_stored_one_rounded_once(show_awkward, metric, told):
    page = show_awkward(**UNET | {"name": "digits", "shown": metric})
    says(chart_in(page, "#benchmark")[1], told)


def test_a_name_breaks_only_between_its_words(show_awkward):
    ends_of_lines = """(name) => {
        const walker = document.createTreeWalker(name, NodeFilter.SHOW_TEXT), lines = {};
        for (let text; (text = walker.nextNode()); ) {
            [...text.data].forEach((letter, place) => {
                const range = new Range();
                range.setStart(text, place), range.setEnd(text, place + 1);
                lines[Math.round(range.getBoundingClientRect().y)] = letter;
            });
        }
        return Object.values(lines).slice(0, -1);
    }"""
    page = show_awkward(PHONE, view="charts", search="last_39")
    ends = page.locator("#charts a.name").evaluate(ends_of_lines)
    assert ends
    assert set(ends) <= {"/", "_"}


def test_a_suite_leads_with_its_mean_which_new_layers_do_not_move(show_awkward):
    for view in ("overview", "charts"):
        first = show_awkward(view=view).locator("#view section").first
        says(first, "Geometric means", "sdxl/layers", "40 benchmarks")
        change = re.search(r"\+([\d.]+)%", first.inner_text())
        assert float(change[1]) == pytest.approx(10, abs=0.6)  # Half of them rose by 21%.


def test_one_cause_that_moves_many_series_is_shown_once(show_awkward):
    page = show_awkward(config="cpu")
    assert page.locator("#open .card").count() == 2
    says(page.locator("#open .card").first, "20 series", "2026-03-31", "night29..night30")
    page.get_by_role("link", name="20 series").click()
    says(page.locator("#charts h2"), "Time 20")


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


def test_compare_gives_unchecked_times_a_mean_of_their_own(browser, tmp_path):
    verified = {"outcome": Outcome.PASSED, "extent": Extent.VERIFIED}
    for config, slower in (("cpu", 1), ("gpu", 2)):
        rows = [
            {"name": "right", "ms": slower, **verified},
            {"name": "splats", "ms": slower**3, **verified, "extent": Extent.RAN_UNCHECKED},
        ]
        header = Header(
            file_format="mlassay_history_v1",
            kind="benchmarks",
            time=FIRST_NIGHT,
            rows=len(rows),
            config=config,
        )
        add_entry(tmp_path, HistoryEntry(header, rows))
    with opened(browser, tmp_path) as page:
        page.get_by_role("link", name="Compare").click()
        means = page.locator("#ratios tr", has_text="Geometric mean")
        expect(means).to_have_text(
            [re.compile(r"mean.*of 1 2\.0"), re.compile(r"unchecked.*of 1 8\.0")]
        )
