// The headline, the tabs and the filters, and drawing the view that the address asks for.

const VIEWS = { overview: overviewView, charts: chartsView, compare: compareView, tests: testsView, benchmark: benchmarkView };
const TABS = { overview: "Overview", charts: "Charts", compare: "Compare", tests: "Tests" };
const RANGES = [["14", "Last 14 nights"], ["30", "Last 30 nights"], ["90", "Last 90 nights"], ["all", "All nights"]];
const STALE_DAYS = 2;

function headlineParts(items, found) {
  if (!items.length && filtersText()) return [h("span.quiet", "Nothing matches the filters")];
  const part = (tone, { length }, text) => length > 0 && h(`span.${tone}`, text(length));
  const problems = [
    part("red", found.withStatus("open"), (count) => counted(count, "open regression")),
    part("red", found.red, (count) => counted(count, "red test")),
    part("amber", found.withStatus("unconfirmed"), (count) => `${number(count)} unconfirmed`),
    part("amber", found.withStatus("suspected"), (count) => `${number(count)} suspected`),
    part("amber", found.withStatus("grown"), (count) => counted(count, "grown error")),
    part("amber", data.misdated, (count) => counted(count, "misdated run")),
    part("amber", found.missing, (count) => `${number(count)} stopped reporting`),
    part("amber", found.unfinished, (count) => counted(count, "unfinished run")),
  ].filter(Boolean);
  const unchecked = part("quiet", found.unchecked, (count) => `${number(count)} ran unchecked`);
  const metric = metrics.get(state.metric);
  const unmeasured = metric && !found.measured && h("span.quiet", `${metric.title} was never measured`);
  if (problems.length || unmeasured) return [unmeasured, ...problems, unchecked];
  return [
    found.measured && (found.judged ? h("span.green", "No open regression") : h("span.quiet", "Too few nights to judge")),
    found.tested.length > 0 && h(found.verified.length ? "span.green" : "span.quiet", "No red test"),
    !found.measured && !found.tested.length && h("span.quiet", "Nothing was measured or tested"),
    unchecked,
    part("quiet", found.judged ? found.young : [], (count) => `${number(count)} not judged yet`),
  ];
}

function latestNightParts(items) {
  let latest = -Infinity;
  for (const item of items) {
    if (item.spans.length) latest = Math.max(latest, item.source.nights[item.spans.at(-1).last].time);
    for (const { run } of Object.values(item.latest)) latest = Math.max(latest, run.time);
  }
  const age = Math.floor((Date.now() - latest) / DAY);
  const [from, to] = chosenDates();
  const clear = h("a", { href: addressOf(NO_FILTERS) }, "clear the filters");
  return [
    items.length > 0 && ["Latest night ", h("b", dateText(latest)), age >= STALE_DAYS && [" ", badge("amber", `${number(age)} days ago`)]],
    filtersText() && [`${number(items.length)} of ${number(data.items.length)} tests and benchmarks, for ${filtersText()}: `, clear],
    from > to && to && badge("amber", "To is before From, so it is ignored"),
  ];
}

function filterFields() {
  const narrow = (changes, how) => go(state.view === "benchmark" ? { ...changes, ...NEW_VIEW, view: "charts" } : changes, how);
  const among = (name, label, options) => select(label, [["", `All ${name}s`], ...options], state[name], (value) => narrow({ [name]: value, shown: "" }));
  const values = (name) => [...new Set(data.sources.map((source) => source[name]))].filter(Boolean).sort().map((value) => [value, value]);
  const search = h("input", { type: "search", placeholder: "Filter by name", "aria-label": "Name", oninput: () => narrow({ search: search.value }, { replace: true }) });
  const chooseRange = (range) => go({ range: range === "dates" ? chosenDates().join("..") : range });
  const date = (label) => h("input", { type: "date", "aria-label": label, onchange: () => go({ range: `${from.value}..${to.value}` }, { replace: true }) });
  const [from, to] = [date("From"), date("To")];
  return {
    search,
    config: among("config", "Config", values("config")),
    machine: among("machine", "Machine", values("machine")),
    metric: among("metric", "Metric", metricsOf(data.items).map(({ name, title }) => [name, title])),
    range: select("Nights", [...RANGES, ["dates", "Between dates"]], state.range, chooseRange),
    from,
    to,
    reset: h("button", { type: "button", onclick: () => go({ range: DEFAULTS.range }) }, "Reset zoom"),
  };
}

/** The fields are made once and only set here, so that typing in one never loses the focus. */
function showFilters() {
  const byDates = !RANGES.some(([range]) => range === state.range);
  const [from, to] = chosenDates();
  const values = { ...state, range: byDates ? "dates" : state.range, from, to };
  for (const [name, field] of Object.entries(fields)) {
    if (field !== document.activeElement || field.tagName === "SELECT") field.value = values[name];
  }
  fields.from.hidden = fields.to.hidden = fields.reset.hidden = !byDates;
}

function render() {
  const items = chosenItems();
  const found = survey(items);
  fill(byId("headline"), joined(headlineParts(items, found), " "));
  fill(byId("latest-night"), joined(latestNightParts(items)));
  document.title = `mlassay: ${[...byId("headline").children].map((part) => part.textContent).join(", ")}`;
  const tabs = Object.entries(TABS).map(([view, title]) => h("a", { href: viewAddress(view), "aria-current": view === state.view }, title));
  fill(byId("tabs"), tabs);
  showFilters();

  const holder = byId("view");
  forgetCharts(holder);
  const view = Object.hasOwn(VIEWS, state.view) ? VIEWS[state.view] : overviewView;
  fill(holder, view(items, found));
  if (!holder.children.length) fill(holder, emptyNote("There is nothing to show"));
}

const fields = filterFields();
fill(byId("filters"), Object.values(fields)).onsubmit = (event) => event.preventDefault();
history.scrollRestoration = "manual";
addEventListener("popstate", () => {
  const place = history.state;
  state = readState();
  if (document.activeElement.tagName === "INPUT") document.activeElement.blur(); // So that it is set too.
  render();
  restorePlace(place);
});
// A link leads to the top of its view, unless it only changes what is drawn in place.
addEventListener("click", (event) => {
  const link = event.target.closest?.("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(readState(link.getAttribute("href")), { toTop: !link.matches(".stay") });
  if (link.dataset.to) byId(link.dataset.to).scrollIntoView();
});
addEventListener("scrollend", savePlace);
addEventListener("keydown", ({ key }) => key === "Escape" && releaseNight());
matchMedia("(prefers-color-scheme: dark)").onchange = render;
render();
restorePlace(history.state);
