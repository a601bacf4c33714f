// What is on show. All of it lies in the address, so that a reload or a shared link gives the same view.

const DEFAULTS = {
  view: "overview",
  search: "",
  config: "",
  machine: "",
  metric: "",
  range: "90", // A number of nights, "all", or two dates such as 2026-03-01..2026-03-20.
  name: "", // The benchmark that is opened or overlaid.
  source: "", // The config and machine of the one that is opened.
  shown: "", // The metric that is drawn.
  baseline: "",
  night: "", // The time of the point that is picked in the opened benchmark.
};
const NO_FILTERS = { search: "", config: "", machine: "", metric: "" };

function readState() {
  return { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

let state = readState();

function addressOf(changes) {
  const chosen = Object.entries({ ...state, ...changes }).filter(([name, value]) => value !== DEFAULTS[name]);
  return `#${new URLSearchParams(chosen)}`;
}

/** Change the address in place: the Back button is for views, not for each letter of a search. */
function remember(changes) {
  history.replaceState(null, "", addressOf(changes));
  state = readState();
}

function update(changes) {
  remember(changes);
  render();
}

function viewAddress(view) {
  return addressOf({ view, name: "", source: "", shown: "", night: "" });
}

function itemLink(item, metric) {
  const changes = { view: "benchmark", name: item.name, source: item.source.id, night: "" };
  return h("a.name", { href: addressOf({ ...changes, shown: metric?.name ?? "" }) }, item.name);
}

function isFiltered() {
  return Object.keys(NO_FILTERS).some((name) => state[name]);
}

function isChosenSource({ config, machine }) {
  return (!state.config || config === state.config) && (!state.machine || machine === state.machine);
}

/** Return the items whose names hold every word of the search, from any config. */
function searchedItems() {
  const words = state.search.toLowerCase().split(/\s+/);
  return data.items.filter((item) => words.every((word) => item.name.toLowerCase().includes(word)));
}

function chosenItems() {
  return searchedItems().filter((item) => isChosenSource(item.source));
}

function chosenFindings(items) {
  const chosen = new Set(items);
  return data.findings.filter(({ item, metric }) => chosen.has(item) && [metric.name, ""].includes(state.metric));
}

/** Return the chosen nights as the times at which the first starts and the last ends. */
function chosenRange() {
  const [from, to] = state.range.split("..").map(Date.parse);
  if (from <= to) return [from, to + DAY];
  const nights = Number(state.range) > 0 ? Number(state.range) : Infinity;
  return [Math.max(FIRST_NIGHT, LAST_NIGHT - (nights - 1) * DAY), LAST_NIGHT + DAY];
}

function isInRange(time, [from, to] = chosenRange()) {
  return from <= time && time < to;
}
