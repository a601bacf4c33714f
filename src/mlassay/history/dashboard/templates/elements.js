// Building elements and wording figures. Text always goes in as text, never as markup.

const DAY = 24 * 60 * 60 * 1000;

const byId = (id) => document.getElementById(id);

/** Make an element, such as h("p.quiet", {id: "x"}, "text"). Empty children are left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element[name] = value;
      else element.setAttribute(name, value);
    }
  }
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean).flatMap(breakable));
  return element;
}

/** Let a long name break between its words. */
function breakable(child) {
  if (typeof child !== "string" || !/\S{20}/.test(child)) return [child];
  return child.split(/(?<=[/_])/).flatMap((word, index) => (index ? [document.createElement("wbr"), word] : [word]));
}

function joined(parts, separator = " · ") {
  return parts.filter(Boolean).flatMap((part, index) => (index ? [separator, part] : [part]));
}

function select(label, options, value, onChoice) {
  const choices = options.map(([choice, text]) => new Option(text, choice));
  const field = h("select", { "aria-label": label, onchange: () => onChoice(field.value) }, choices);
  field.value = value;
  return field;
}

/** A titled part of a view, or nothing if it has no rows. */
function section(id, title, rows, explanation, render) {
  if (!rows.length) return null;
  const heading = h("h2", title, " ", h("span.count", number(rows.length)));
  return h("section", { id }, heading, explanation && h("p.quiet", explanation), render(rows, id));
}

/** Return the rows on show in the list `id`, and a button for more. Thousands cost nothing unseen. */
function paged(id, rows, pageSize) {
  const unfolded = state.more.split(" ").filter((name) => name === id).length;
  const shown = rows.slice(0, pageSize * (1 + 2 * unfolded));
  const onclick = () => go({ more: `${state.more} ${id}`.trim() }, { replace: true });
  const more = h("button.more", { type: "button", "aria-label": "Show more", onclick }, `Show more (${number(rows.length - shown.length)} left)`);
  return [shown, shown.length < rows.length && more];
}

function cardGrid(id, rows, pageSize, render, selector = "div.cards") {
  const [shown, more] = paged(id, rows, pageSize);
  return [h(selector, shown.map((row) => render(row))), more];
}

/** Each column is [title, cell of a row, class]. On a phone, each row becomes a block. */
function table(id, rows, columns, pageSize = 15) {
  const [shown, more] = paged(id, rows, pageSize);
  const titles = columns.map(([title, , kind]) => h(`th.${kind ?? "text"}`, title));
  const rowOf = (row) =>
    h("tr", columns.map(([title, cell, kind]) => h(`td.${kind ?? "text"}`, { "data-title": title }, cell(row))));
  return [h("div.scroll", h("table", h("thead", h("tr", titles)), h("tbody", shown.map(rowOf)))), more];
}

/** What stands in place of a view that has nothing to show. */
function emptyNote(what) {
  const filters = filtersText();
  return h("p.empty", what, filters ? [` for ${filters}. `, h("a", { href: addressOf(NO_FILTERS) }, "Clear the filters")] : ".");
}

function badge(tone, text) {
  return h(`span.badge.${tone}`, text);
}

/** An address from a results file is followed only if it is a web page's. */
function jobLink(address, text = "job") {
  if (!/^https?:\/\//i.test(address ?? "")) return null;
  return h("a", { href: address, target: "_blank", rel: "noreferrer" }, text);
}

/** Link to a page of the repository that a job ran in, if the job's address shows which that is. */
function repositoryLink(job, page, text) {
  const repository = job?.match(/^(.+)\/actions\/runs\//)?.[1];
  return (repository && jobLink(`${repository}/${page}`, h("code", text))) || h("code", text);
}

function commitText(commit, job) {
  if (!commit) return null;
  return h("span.unbroken", "commit ", repositoryLink(job, `commit/${encodeURIComponent(commit)}`, commit.slice(0, 10)));
}

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const FOUR_DIGITS = new Intl.NumberFormat("en-US", { minimumSignificantDigits: 4, maximumSignificantDigits: 4 });

function number(count) {
  return WHOLE.format(count);
}

function plural(count, thing) {
  return count === 1 ? thing : `${thing}s`;
}

function counted(count, thing) {
  return `${number(count)} ${plural(count, thing)}`;
}

function dateText(time) {
  return new Date(time).toISOString().slice(0, 10);
}

/** Return the size and name of the unit that suits a value: 3,000,000 bytes are shown in MiB. */
function displayUnit(metric, value) {
  if (metric.unit === "bytes") {
    return [[2 ** 30, "GiB"], [2 ** 20, "MiB"]].find(([size]) => value >= size) ?? [2 ** 10, "KiB"];
  }
  return [1, ["count", "ratio"].includes(metric.unit) ? "" : metric.unit];
}

function figureText(metric, value) {
  if (metric.unit === "count") return number(value);
  if (metric.unit === "ratio") return value.toExponential(2);
  const [size, unit] = displayUnit(metric, value);
  return `${(value / size >= 1000 ? WHOLE : FOUR_DIGITS).format(value / size)} ${unit}`;
}

function percentText(ratio) {
  return `${ratio < 1 ? "-" : "+"}${(100 * Math.abs(ratio - 1)).toFixed(1)}%`;
}

function geometricMean(ratios) {
  return Math.exp(ratios.reduce((sum, ratio) => sum + Math.log(ratio), 0) / ratios.length);
}

function ratioText(ratio) {
  return `${ratio < 0.1 ? ratio.toPrecision(2) : ratio.toFixed(2)}×`;
}
