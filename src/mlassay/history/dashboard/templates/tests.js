// Outcomes: pass rates, and the tests that are red, flaky, fixed, expected to fail, skipped or gone.

const STRIP_NIGHTS = 14;

/** Green means verified. */
function outcomeTone(ending) {
  if (isRed(ending.outcome)) return "red";
  return { passed: isVerified(ending) ? "green" : "quiet", flaky: "amber", "expected failure": "purple" }[ending.outcome] ?? "quiet";
}

/** A pass says how far it went, unless its output was verified. */
function outcomeText(ending) {
  return isPass(ending) && ending.extent && !isVerified(ending) ? `${ending.outcome} (${ending.extent})` : ending.outcome;
}

function outcomeBadge(ending) {
  return badge(outcomeTone(ending), outcomeText(ending));
}

function jobLinks({ jobs }) {
  return joined(jobs.map((job, index) => jobLink(job, jobs.length > 1 ? `job ${index + 1}` : "job")));
}

function newestFirst(items) {
  const since = new Map(items.map((item) => [item, endingSince(item).time]));
  return items.sort((one, other) => since.get(other) - since.get(one));
}

function testsView(items, found) {
  const range = chosenRange();
  const tested = items.filter(({ spans }) => spans.length);
  const ending = (outcome) => newestFirst(tested.filter((item) => currentEnding(item)?.outcome === outcome));
  const fixed = ending("passed").filter((item) => {
    const before = lastLapse(item);
    return before && before.outcome !== "flaky" && isInRange(endingSince(item).time, range);
  });
  const flaky = tested.map((item) => ({ item, spans: flakySpans(item, range) })).filter(({ spans }) => spans.length);
  const bySource = [...Map.groupBy(tested, ({ source }) => source)];
  return [
    section("pass-rates", "Pass rates", bySource,
      "Each test counts once a night. Skips are left out, and neither an expected failure nor an unexpected pass is a pass. " +
      "A cross is an unfinished night, and a diamond one with several runs.",
      (rows, id) => cardGrid(id, rows, 6, ([source, its]) => passRateCard(source, its))) ?? emptyNote("No test has run"),
    redSection(found.red),
    section("flaky", "Flaky", flaky, "In the chosen nights they passed only on a retry, or went red and back more than once.", flakyTable),
    section("unchecked", "Ran unchecked", newestFirst(found.unchecked), "They passed, but their outputs are not verified.", endingTable),
    section("fixed", "Fixed", fixed, "They began to pass in the chosen nights.", (rows, id) => endingTable(rows, id, lastLapse, "Was")),
    section("expected", "Expected failures", ending("expected failure"), "", endingTable),
    section("skipped", "Skipped", ending("skipped"), "", endingTable),
    section("gone", "No longer run", tested.filter((item) => !currentEnding(item) && !item.absence.moved), "", absenceTable),
  ];
}

function redSection(items) {
  return section("red", "Red tests", items, "As their latest run ended, the newest failures first.", endingTable);
}

function lastLapse({ spans }) {
  return spans.findLast(({ outcome }) => outcome !== "passed" && outcome !== "skipped");
}

function endingTable(items, id, endingOf = ({ spans }) => spans.at(-1), title = "Outcome") {
  const since = (item) => {
    const night = endingSince(item);
    return [h("span.unbroken", night.date), " ", jobLinks(night), night.compiler && h("p.quiet", `compiler ${night.compiler}`)];
  };
  return table(id, items, [
    ["Test", (item) => whatAndWhere(item), "title"],
    [title, (item) => outcomeBadge(endingOf(item))],
    ["Cause", (item) => endingOf(item).cause, "cause"],
    ["Since", since],
    ["Last nights", strip],
  ]);
}

/** One square for each of the config's latest nights. */
function strip({ spans, source: { nights } }) {
  const squares = nights.slice(-STRIP_NIGHTS).map((night, place, shown) => {
    const index = nights.length - shown.length + place;
    const span = spans.findLast(({ first, last }) => first <= index && index <= last);
    return h(`i.${span ? outcomeTone(span) : "none"}`, { title: `${night.date}: ${span ? outcomeText(span) : "not run"}` });
  });
  return h("span.strip", { role: "img", "aria-label": squares.map(({ title }) => title).join(", ") }, squares);
}

function flakySpans({ spans, source: { nights } }, [from, to]) {
  const [start, end] = [nights.findIndex(({ time }) => time >= from), nights.findLastIndex(({ time }) => time < to)];
  const recent = spans
    .map((span) => ({ ...span, first: Math.max(span.first, start), last: Math.min(span.last, end) }))
    .filter(({ first, last, outcome }) => start >= 0 && first <= last && outcome !== "skipped");
  const lapses = recent.filter((span, index) => isRed(span.outcome) && recent[index + 1]?.outcome === "passed");
  return recent.filter((span) => span.outcome === "flaky" || (lapses.length > 1 && lapses.includes(span)));
}

function flakyTable(rows, id) {
  const dates = ({ item, spans }) => {
    const all = spans.flatMap(({ first, last }) => item.source.nights.slice(first, last + 1).map(({ date }) => date)).reverse();
    return all.slice(0, 4).join(", ") + (all.length > 4 ? ` and ${number(all.length - 4)} more` : "");
  };
  return table(id, rows, [
    ["Test", ({ item }) => whatAndWhere(item), "title"],
    ["Latest cause", ({ spans }) => spans.at(-1).cause, "cause"],
    ["Nights", dates],
    ["Last nights", ({ item }) => strip(item)],
  ]);
}

function spanTable({ source: { nights } }, spans, id) {
  return table(id, spans, [
    ["Nights", ({ first, last }) => [...new Set([nights[first].date, nights[last].date])].join(" to "), "title"],
    ["Outcome", outcomeBadge],
    ["Cause", ({ cause }) => cause, "cause"],
    ["First seen with", ({ first }) => joined(nightFacts(nights[first]))],
  ]);
}

function nightFacts(night) {
  return [night.compiler && `compiler ${night.compiler}`, commitText(night.commit, night.jobs.at(-1)), night.jobs.length > 0 && jobLinks(night)];
}

function passRateCard(source, items) {
  const silent = source.silentAfter && badge("amber", "stopped");
  const caption = h("figcaption", h("div", h("b", source.config), h("p.quiet", source.machine)), h("div.badges", silent));
  return h("figure.card", caption, chart(`Pass rate of ${source.label}`, () => passRateContent(source, items)));
}

/** Return the source's nights, each with how many of the items ended in each way, and its rate. */
function tallies(source, items) {
  const nights = source.nights.map((night) => ({ ...night, time: night.time + DAY / 2, counts: {}, tried: 0, passed: 0 }));
  for (const span of items.flatMap(({ spans }) => spans)) {
    const [text, tried, passed] = [outcomeText(span), span.outcome !== "skipped", isPass(span)];
    for (let index = span.first; index <= span.last; index++) {
      const night = nights[index];
      night.counts[text] = (night.counts[text] ?? 0) + 1;
      night.tried += tried;
      night.passed += passed;
    }
  }
  return nights.map((night) => ({ ...night, rate: night.tried && !night.unfinished.length ? night.passed / night.tried : null }));
}

function passRateContent(source, items) {
  const range = chosenRange();
  const nights = tallies(source, items).filter((night) => isInRange(night.time, range) && (night.tried || night.unfinished.length));
  const rated = nights.filter(({ rate }) => rate !== null);
  const lowest = Math.min(0.98, ...rated.map(({ rate }) => rate));
  const margin = (1 - lowest) * 0.15;
  const marks = (shown, valueOf, symbol, tone) => trace(shown, valueOf, { mode: "markers", marker: { symbol, size: 9, color: color(tone) } });
  return {
    range,
    yaxis: { range: [lowest - 2 * margin, 1 + margin], tickformat: ".1~%" },
    traces: [
      trace(nights, ({ rate }) => rate, { mode: "lines+markers", line: { color: color("blue"), width: 2 }, marker: { size: 3.5 } }),
      marks(rated.filter(({ runs }) => runs > 1), ({ rate }) => rate, "diamond", "purple"),
      marks(nights.filter(({ unfinished }) => unfinished.length), () => lowest - margin, "x", "amber"),
    ],
    stops: nights.map((night) => ({ time: night.time, describe: () => describeNight(night) })),
  };
}

function describeNight(night) {
  // Rounded down, so that one failure among thousands is never 100%.
  const rate = night.rate === null ? "no rate" : `${(Math.floor(1000 * night.rate) / 10).toFixed(1)}%`;
  return joined([
    h("b", `${night.date}: ${rate}`),
    night.unfinished.length > 0 && badge("amber", `unfinished: ${night.unfinished.join("; ")}`),
    night.runs > 1 && badge("quiet", `${night.runs} runs, the latest counts`),
    Object.entries(night.counts).map(([text, count]) => `${text}: ${number(count)}`).join(", "),
    ...nightFacts(night),
  ]);
}
