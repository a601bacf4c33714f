// Shifts, as cards and as rows.

const TONES = {
  open: "red",
  unconfirmed: "amber",
  suspected: "amber",
  grown: "amber",
  improvement: "green",
  recovered: "quiet",
  accepted: "purple",
};
const UNRESOLVED = ["open", "unconfirmed", "suspected", "grown"];
const LEVELS_KEY = "Before and after are fitted levels, not the values of single nights.";
const CARDS_SHOWN = 6;
const KERNELS_UNFOLDED = 3;

function statusBadge(finding) {
  return badge(TONES[finding.status], `${finding.change} ${finding.status}`);
}

function nightsText({ nights, kind }) {
  return [nights, kind !== "step" && h("p.quiet", kind)];
}

function commitRange({ commits, surelyOld, surelyNew }) {
  if (!commits) return null;
  const ends = [surelyOld, surelyNew].map(({ commit }) => encodeURIComponent(commit));
  return ends[0] === ends[1] ? commits : repositoryLink(surelyNew.job, `compare/${ends.join("...")}`, commits);
}

/** A line breaks before an option, and not between its dashes. */
function commandText(command) {
  return h("code.command", joined(command.split(/ (?=--)/).map((part) => h("span", part)), " "));
}

function levelTitle({ metric, status }) {
  if (status === "unconfirmed") return "Level → now";
  return metric.noisy ? "Fitted level" : "Value";
}

/** Put the shifts that have one cause together. The widest cause comes first, led by its largest. */
function byCause(findings) {
  return [...Map.groupBy(findings, (finding) => finding.cause ?? finding).values()].sort((a, b) => b.length - a.length);
}

/** Name a cause's series, with a link to their charts, or else the one series. */
function causeTitle([lead, ...others]) {
  const { item, metric, cause } = lead;
  if (!others.length) return whatAndWhere(item, metric);
  const href = viewAddress("charts", { cause, config: item.source.config, machine: item.source.machine, shown: metric.name });
  return [h("a.name", { href }, `${number(others.length + 1)} series`), " moved together", h("p.quiet", item.source.label), h("p.quiet", "Most: ", itemLink(item, metric))];
}

function causeChange(together) {
  const [lead, least] = [together[0], together.at(-1)];
  return lead.change === least.change ? lead.change : `${least.change} to ${lead.change}`;
}

function findingCard(together, { withChart = true } = {}) {
  const [finding] = together;
  const { item, metric } = finding;
  const jobs = joined([jobLink(finding.surelyOld.job, "before"), jobLink(finding.surelyNew.job, "after")]);
  const facts = [
    ["Changes", together.length > 1 && causeChange(together)],
    [levelTitle(finding), `${finding.before} → ${finding.after}`],
    ["Night", nightsText(finding)],
    ["Compiler", finding.compilers],
    ["Commits", commitRange(finding)],
    ["Jobs", jobs.length > 0 && jobs],
    ["Note", finding.note],
    ["Kernels", finding.kernels.length > 0 && kernelList(finding)],
    ["To keep it", !withChart && finding.accept && commandText(finding.accept)],
  ];
  const title = withChart ? causeTitle(together) : badge(TONES[finding.status], finding.status);
  const size = h(`div.size.${TONES[finding.status]}`, h("b", finding.change), h("span", metric.label));
  return h(
    `figure.card.finding.${TONES[finding.status]}`,
    h("figcaption", h("div", title), size),
    withChart && [seriesChart(item, metric), outOfRangeNote(finding)],
    h("dl", facts.filter(([, fact]) => fact).map(([name, fact]) => [h("dt", name), h("dd", fact)])),
  );
}

function kernelList({ kernels, moreKernels, place }) {
  const rows = kernels.map(([name, change]) => h("li", h("code", name), h("p.quiet", change)));
  if (moreKernels) rows.push(h("li.quiet", `and ${number(moreKernels)} more`));
  const [shown, more] = paged(`kernels-${place}`, rows, KERNELS_UNFOLDED);
  return [h("ul.kernels", shown), more];
}

function findingTable(findings, id) {
  return table(id, byCause(findings), [
    ["Change", (together) => h(`b.${TONES[together[0].status]}`, causeChange(together)), "lead"],
    ["Benchmark", causeTitle, "title"],
    ["Metric", ([one]) => one.metric.label],
    ["Fitted level", ([one]) => `${one.before} → ${one.after}`, "unbroken"],
    ["Night", ([one]) => nightsText(one)],
    ["Compiler", ([one]) => [one.compilers, h("p", commitRange(one)), one.note && h("p.quiet", one.note)]],
  ]);
}

/** The first few causes get a chart each, and the rest a row. */
function cardsThenTable(findings, id) {
  const causes = byCause(findings);
  const rest = causes.slice(CARDS_SHOWN).flat();
  const cards = causes.slice(0, CARDS_SHOWN).map((together) => findingCard(together));
  return [h("div.cards.fill", cards), rest.length > 0 && findingTable(rest, id)];
}

function acceptanceTable(acceptances, id) {
  return table(id, acceptances, [
    ["Benchmark", ({ item, metric }) => whatAndWhere(item, metrics.get(metric)), "title"],
    ["Metric", ({ metric }) => (metric === null ? "all, retired" : (metrics.get(metric)?.label ?? metric))],
    ["From", ({ time }) => dateText(time), "unbroken"],
    ["Reason", ({ reason }) => reason],
  ]);
}

function whatAndWhere(item, metric) {
  return [itemLink(item, metric), h("p.quiet", item.source.label)];
}
