// The first view: all that needs someone, the most urgent first.

/** Sort the chosen items into the lists that the headline and the overview share. */
function survey(items) {
  const findings = Map.groupBy(chosenFindings(items), ({ status }) => status);
  const sources = new Set(items.map(({ source }) => source));
  // A run that ended before its first test belongs to no config, and concerns them all.
  const concerns = (source) => sources.has(source) || !source.config || (!state.search && isChosenSource(source));
  const series = items.flatMap((item) => Object.entries(item.latest).filter(([name]) => isChosenMetric(name)));
  const tested = items.filter((item) => currentEnding(item) && currentEnding(item).outcome !== "skipped");
  return {
    withStatus: (status) => findings.get(status) ?? [],
    tested,
    red: newestFirst(tested.filter((item) => isRed(currentEnding(item).outcome))),
    verified: tested.filter((item) => isVerified(currentEnding(item))),
    unchecked: tested.filter((item) => isUnchecked(currentEnding(item))),
    missing: items.filter(isMissing),
    unfinished: data.sources.filter((source) => source.unfinished && concerns(source)),
    measured: series.length > 0,
    judged: series.some(([, { judged }]) => judged),
    young: items.filter((item) => item.latest[TIME.name]?.judged === false && !item.absence && isChosenMetric(TIME.name)),
  };
}

function overviewView(items, found) {
  const range = chosenRange();
  const recent = (status) =>
    found.withStatus(status).filter(({ surelyNew }) => isInRange(surelyNew.time, range)).sort((a, b) => b.first.time - a.first.time);
  const accepted = items
    .flatMap((item) => item.acceptances.map((acceptance) => ({ item, ...acceptance })))
    .filter(({ time, metric }) => Date.parse(time) >= range[0] && isChosenMetric(metric));
  const sections = [
    data.misdated.length > 0 && h("p.notice", `Left out, since dated far in the future: ${data.misdated.join("; ")}`),
    isChosenMetric(TIME.name) && meansSection(),
    section("open", "Open regressions", found.withStatus("open"),
      `Each stays open until it is won back or accepted. ${LEVELS_KEY}`, cardsThenTable),
    redSection(found.red),
    section("unconfirmed", "Unconfirmed", found.withStatus("unconfirmed"),
      "Far beyond the noise, but too recent to count. Each will turn out to be a spike or a regression.", cardsThenTable),
    section("unfinished", "Unfinished runs", found.unfinished,
      "Results are missing from the latest night of these configs.", unfinishedTable),
    section("missing", "Stopped reporting", found.missing,
      "Nothing is known about these any more. If one is gone for good, say so with mlassay history retire.", missingTables),
    section("suspected", "Suspected", found.withStatus("suspected"),
      "Among this many series, luck would give a few like these. Further nights will tell.", findingTable),
    section("grown", "Numerical errors that have grown", found.withStatus("grown"),
      "The relative L2 error has more than doubled, and is above 1e-6.", findingTable),
    section("improvements", "Improvements", recent("improvement"), "In the chosen nights, the latest first.", findingTable),
    section("recovered", "Regressions that were won back", recent("recovered"), "", findingTable),
    section("accepted", "Accepted", accepted, "", acceptanceTable),
    section("young", "Not judged yet", found.young, `A time is judged once its baseline has ${data.shortestSeries} nights.`, youngTable),
  ];
  return [tiles(found, recent("improvement")), sections];
}

function tiles(found, improvements) {
  const open = found.withStatus("open");
  const tile = (count, text, tone, target) => {
    const scroll = () => document.getElementById(target)?.scrollIntoView();
    const content = [h("b", number(count)), h("span", text)];
    if (!count) return h("div.tile.quiet", content);
    if (target) return h(`button.tile.${tone}`, { type: "button", onclick: scroll }, content);
    return h(`a.tile.${tone}`, { href: viewAddress("tests") }, content);
  };
  return h(
    "div.tiles",
    tile(open.length, plural(open.length, "open regression"), "red", "open"),
    tile(found.red.length, plural(found.red.length, "red test"), "red", "red"),
    tile(found.withStatus("unconfirmed").length, "unconfirmed", "amber", "unconfirmed"),
    tile(found.missing.length, "stopped reporting", "amber", "missing"),
    tile(improvements.length, plural(improvements.length, "improvement"), "green", "improvements"),
    tile(found.verified.length, `of ${counted(found.tested.length, "test")} verified`, "plain"),
  );
}

function unfinishedTable(sources, id) {
  return table(id, sources, [
    ["Config", (source) => h("b", source.label), "title"],
    ["Night", (source) => source.nights.at(-1).date, "unbroken"],
    ["Why", (source) => source.nights.at(-1).unfinished.join("; ")],
    ["Jobs", (source) => jobLinks(source.nights.at(-1))],
  ]);
}

function absenceText({ absence }) {
  if (absence.retired !== null) return `retired: ${absence.retired}`;
  if (absence.moved) return `on another machine after ${absence.lastNight}`;
  return `no longer ${absence.timed ? "timed" : "tested"} after ${absence.lastNight}`;
}

/** A config that has stopped altogether is one line, and not one for each of its tests. */
function missingTables(items, id) {
  const silent = Map.groupBy(items.filter(({ source }) => source.silentAfter), ({ source }) => source);
  const single = items.filter(({ source }) => !source.silentAfter);
  const lines = [...silent].map(([source, its]) => {
    const red = its.filter((item) => isRed(item.spans.at(-1)?.outcome)).length;
    const counts = `${counted(its.length, "test")}${red ? `, ${number(red)} red when last run` : ""}`;
    return h("p.notice", h("b", source.label), ` has reported nothing after ${source.silentAfter} (${counts}).`);
  });
  return [lines, single.length > 0 && absenceTable(single, id)];
}

function absenceTable(items, id) {
  return table(id, items, [
    ["Test", (item) => whatAndWhere(item), "title"],
    ["State", absenceText],
    ["Last outcome", (item) => item.spans.length > 0 && outcomeBadge(item.spans.at(-1))],
    ["Cause", (item) => item.spans.at(-1)?.cause],
  ]);
}

function youngTable(items, id) {
  return table(id, items, [
    ["Benchmark", (item) => whatAndWhere(item, TIME), "title"],
    ["Recent time", (item) => figureText(TIME, item.latest[TIME.name].value), "unbroken"],
    ["Night", (item) => dateText(item.latest[TIME.name].run.time), "unbroken"],
  ]);
}
