// What is on show is one value, `state`, which lies in the address. Every view is drawn from it, and
// only `go` changes it. So a reload, a shared link and the Back button all give the same view.

const DEFAULTS = {
  view: "overview",
  search: "",
  config: "",
  machine: "",
  metric: "",
  cause: "", // Only the series that one cause moved.
  range: "90", // A number of nights, "all", or two dates as they were typed: 2026-03-01..2026-03-20.
  name: "", // The benchmark that is opened or overlaid.
  source: "", // The config and machine of the one that is opened.
  shown: "", // The metric that is drawn.
  baseline: "",
  night: "", // The time that every chart holds.
  more: "", // The lists that are unfolded, each named once for every time that it was.
};
const NO_FILTERS = { search: "", config: "", machine: "", metric: "", cause: "" };
const NEW_VIEW = { name: "", source: "", shown: "", more: "" };

function readState(address = location.hash) {
  return { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(address.slice(1))) };
}

let state = readState();

/** Any other change lets go of a held night. */
function addressOf(changes) {
  const chosen = Object.entries({ ...state, night: "", ...changes }).filter(([name, value]) => value !== DEFAULTS[name]);
  return `#${new URLSearchParams(chosen)}`;
}

/** `replace` is for steps too small for the Back button, such as each letter of a search. */
function go(changes, { replace = false, toTop = false } = {}) {
  const place = savePlace();
  history[replace ? "replaceState" : "pushState"](place, "", addressOf(changes));
  state = readState();
  if (Object.keys(changes).join() === "night") {
    showHeldNight(); // Drawing afresh would take the chart from under the pointer.
  } else {
    render();
    restorePlace(toTop ? { focus: place.focus } : place);
  }
}

// The reader's place belongs to the browser's history, and not to a link that is shared.

function savePlace() {
  const place = {
    // From the view's top, since what is above it changes in height.
    scroll: scrollY > 0 ? -byId("view").getBoundingClientRect().top : null,
    focus: controls().find(({ element }) => element === document.activeElement)?.name,
  };
  history.replaceState(place, "");
  return place;
}

function restorePlace(place) {
  if (place?.focus) {
    const same = controls().find(({ name }) => name === place.focus);
    // A date field that is given the focus again returns to its first part.
    if (same?.element !== document.activeElement) (same?.element ?? byId("view")).focus({ preventScroll: true });
  }
  scrollTo(0, place?.scroll ? scrollY + byId("view").getBoundingClientRect().top + place.scroll : 0);
}

/** Return all that can have the focus, each with a name that outlasts drawing it afresh. */
function controls() {
  const seen = new Map();
  return [...document.querySelectorAll("a, button, input, select, .frame")].map((element) => {
    const label = `${element.parentElement.closest("[id]")?.id} ${element.getAttribute("aria-label") ?? element.textContent}`;
    seen.set(label, (seen.get(label) ?? 0) + 1);
    return { element, name: `${label} ${seen.get(label)}` };
  });
}

function viewAddress(view, filters = {}) {
  return addressOf({ ...NEW_VIEW, view, ...filters });
}

function itemLink(item, metric) {
  const changes = { name: item.name, source: item.source.id, shown: metric?.name ?? "" };
  return h("a.name", { href: viewAddress("benchmark", changes) }, item.name);
}

/** Such as "config cpu and search unet", or nothing if no filter is set. */
function filtersText() {
  const told = { ...state, metric: metrics.get(state.metric)?.label, cause: `of ${state.cause.split(" ")[0]}` };
  return Object.keys(NO_FILTERS).filter((name) => state[name]).map((name) => `${name} ${told[name] ?? state[name]}`).join(" and ");
}

function isChosenSource({ config, machine }) {
  return (!state.config || config === state.config) && (!state.machine || machine === state.machine);
}

/** Return the items whose names hold every word of the search, from any config. */
function searchedItems(items = data.items) {
  const words = state.search.toLowerCase().split(/\s+/);
  const moved = new Set(data.findings.filter(({ cause }) => cause === state.cause).map(({ item }) => item.name));
  return items.filter(({ name }) => words.every((word) => name.toLowerCase().includes(word)) && (!state.cause || moved.has(name)));
}

function chosenItems(items = data.items) {
  return searchedItems(items).filter((item) => isChosenSource(item.source));
}

function isChosenMetric(name) {
  return [name, ""].includes(state.metric);
}

function chosenFindings(items) {
  const chosen = new Set(items);
  return data.findings.filter(({ item, metric }) => chosen.has(item) && isChosenMetric(metric.name));
}

/** Return the From and To dates, as they were typed if they were. */
function chosenDates() {
  if (state.range.includes("..")) return state.range.split("..");
  const nights = Number(state.range) > 0 ? Number(state.range) : Infinity;
  return [Math.max(FIRST_NIGHT, LAST_NIGHT - (nights - 1) * DAY), LAST_NIGHT].map(dateText);
}

/** Return the times at which the first night starts and the last ends. An unfit date is left open. */
function chosenRange() {
  const [from, to] = chosenDates().map(Date.parse);
  const start = from > FIRST_NIGHT ? from : FIRST_NIGHT;
  return [start, (to >= start && to < LAST_NIGHT ? to : Math.max(LAST_NIGHT, start)) + DAY];
}

function isInRange(time, [from, to] = chosenRange()) {
  return from <= time && time < to;
}
