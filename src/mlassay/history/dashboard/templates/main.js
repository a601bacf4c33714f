// The headline, the tabs and the filters, and drawing the view that the address asks for.

const VIEWS = { overview: overviewView, charts: chartsView, compare: compareView, tests: testsView, benchmark: benchmarkView };
const TABS = { overview: "Overview", charts: "Charts", compare: "Compare", tests: "Tests" };
const RANGES = [["14", "Last 14 nights"], ["30", "Last 30 nights"], ["90", "Last 90 nights"], ["all", "All nights"]];
const STALE_DAYS = 2;

const byId = (id) => document.getElementById(id);

function headlineParts(items, found) {
  if (!items.length && isFiltered()) return [h("span.quiet", "Nothing matches the filters")];
  const part = (tone, { length }, text) => length > 0 && h(`span.${tone}`, text(length));
  const problems = [
    part("red", found.withStatus("open"), (count) => counted(count, "open regression")),
    part("red", found.red, (count) => counted(count, "red test")),
    part("amber", found.withStatus("unconfirmed"), (count) => `${number(count)} unconfirmed`),
    part("amber", found.missing, (count) => `${number(count)} stopped reporting`),
    part("amber", found.unfinished, (count) => counted(count, "unfinished run")),
  ].filter(Boolean);
  if (problems.length) return problems;
  const tested = items.some((item) => currentEnding(item) && currentEnding(item).outcome !== "skipped");
  return [
    found.judged ? h("span.green", "No open regression") : h("span.quiet", "Too few nights to judge"),
    tested && h("span.green", "No red test"),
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
  const clear = h("a", { href: addressOf(NO_FILTERS) }, "clear the filters");
  return [
    items.length > 0 && ["Latest night ", h("b", dateText(latest)), age >= STALE_DAYS && [" ", badge("amber", `${number(age)} days ago`)]],
    isFiltered() && [`${number(items.length)} of ${number(data.items.length)} tests and benchmarks: `, clear],
  ];
}

function filterFields() {
  const narrow = (changes) => update(state.view === "benchmark" ? { ...changes, view: "charts", name: "", source: "", shown: "", night: "" } : changes);
  const among = (name, label, options) => select(label, [["", `All ${name}s`], ...options], state[name], (value) => narrow({ [name]: value, shown: "" }));
  const values = (name) => [...new Set(data.sources.map((source) => source[name]))].filter(Boolean).sort().map((value) => [value, value]);
  const search = h("input", { type: "search", placeholder: "Filter by name", "aria-label": "Name", oninput: () => narrow({ search: search.value }) });
  const chooseRange = (range) => update({ range: range === "dates" ? chosenDates().join("..") : range });
  const date = (label) => h("input", { type: "date", "aria-label": label, onchange: () => update({ range: `${from.value}..${to.value}` }) });
  const [from, to] = [date("From"), date("To")];
  return {
    search,
    config: among("config", "Config", values("config")),
    machine: among("machine", "Machine", values("machine")),
    metric: among("metric", "Metric", metricsOf(data.items).map(({ name, title }) => [name, title])),
    range: select("Nights", [...RANGES, ["dates", "Between dates"]], state.range, chooseRange),
    from,
    to,
    reset: h("button", { type: "button", onclick: () => update({ range: DEFAULTS.range }) }, "Reset zoom"),
  };
}

function chosenDates() {
  const [from, to] = chosenRange();
  return [from, to - DAY].map(dateText);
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
  if (!holder.children.length) fill(holder, h("p.empty", "There is nothing to show here."));
}

const fields = filterFields();
fill(byId("filters"), Object.values(fields)).onsubmit = (event) => event.preventDefault();
addEventListener("hashchange", () => {
  state = readState();
  if (document.activeElement.tagName === "INPUT") document.activeElement.blur(); // So that it is set too.
  render();
});
// Back and Forward restore their own place. A link leads to the top of its view.
addEventListener("click", ({ target }) => target.closest?.("a[href^='#']") && setTimeout(() => scrollTo(0, 0)));
matchMedia("(prefers-color-scheme: dark)").onchange = render;
render();
