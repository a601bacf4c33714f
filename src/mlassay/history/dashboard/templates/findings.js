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

function findingCard(finding, { withChart = true } = {}) {
  const { item, metric } = finding;
  const jobs = joined([jobLink(finding.surelyOld.job, "before"), jobLink(finding.surelyNew.job, "after")]);
  const facts = [
    [levelTitle(finding), `${finding.before} → ${finding.after}`],
    ["Night", nightsText(finding)],
    ["Compiler", finding.compilers],
    ["Commits", commitRange(finding)],
    ["Jobs", jobs.length > 0 && jobs],
    ["Note", finding.note],
    ["Kernels", finding.kernels.length > 0 && kernelList(finding)],
    ["To keep it", !withChart && finding.accept && commandText(finding.accept)],
  ];
  const title = withChart ? [itemLink(item, metric), h("p.quiet", item.source.label)] : badge(TONES[finding.status], finding.status);
  const size = h(`div.size.${TONES[finding.status]}`, h("b", finding.change), h("span", metric.label));
  return h(
    `figure.card.finding.${TONES[finding.status]}`,
    h("figcaption", h("div", title), size),
    withChart && seriesChart(item, metric, { finding }),
    h("dl", facts.filter(([, fact]) => fact).map(([name, fact]) => [h("dt", name), h("dd", fact)])),
  );
}

function kernelList({ kernels, moreKernels }) {
  const rows = kernels.map(([name, change]) => h("li", h("code", name), h("p.quiet", change)));
  if (moreKernels) rows.push(h("li.quiet", `and ${number(moreKernels)} more`));
  const folded = rows.splice(KERNELS_UNFOLDED);
  return [h("ul.kernels", rows), folded.length > 0 && h("details", h("summary", "More kernels"), h("ul.kernels", folded))];
}

function findingTable(findings) {
  return table(findings, [
    ["Change", (one) => h(`b.${TONES[one.status]}`, one.change), "lead"],
    ["Benchmark", (one) => whatAndWhere(one.item, one.metric), "title"],
    ["Metric", (one) => one.metric.label],
    ["Fitted level", (one) => `${one.before} → ${one.after}`, "unbroken"],
    ["Night", nightsText],
    ["Compiler", (one) => [one.compilers, h("p", commitRange(one)), one.note && h("p.quiet", one.note)]],
  ]);
}

/** The largest few get a chart each, and the rest a row. */
function cardsThenTable(findings) {
  const rest = findings.slice(CARDS_SHOWN);
  const cards = findings.slice(0, CARDS_SHOWN).map((finding) => findingCard(finding));
  return [h("div.cards.fill", cards), rest.length > 0 && findingTable(rest)];
}

function acceptanceTable(acceptances) {
  return table(acceptances, [
    ["Benchmark", ({ item, metric }) => whatAndWhere(item, metrics.get(metric)), "title"],
    ["Metric", ({ metric }) => (metric === null ? "all, retired" : (metrics.get(metric)?.label ?? metric))],
    ["From", ({ time }) => dateText(time), "unbroken"],
    ["Reason", ({ reason }) => reason],
  ]);
}

function whatAndWhere(item, metric) {
  return [itemLink(item, metric), h("p.quiet", item.source.label)];
}
