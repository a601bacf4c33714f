// One series' chart, the grid of them, and the page of one benchmark.

const CONTEXT_NIGHTS = 14;

function seriesChart(item, metric, options) {
  return chart(`${metric.label} of ${item.name}`, () => seriesContent(item, metric), options);
}

/** The chosen nights hold for every chart, so a shift can lie outside its own. */
function outOfRangeNote({ first, earliest }) {
  if (isInRange(first.time)) return null;
  const range = [Math.max(earliest.time - CONTEXT_NIGHTS * DAY, FIRST_NIGHT), LAST_NIGHT].map(dateText).join("..");
  return h("p.small", `The shift began on ${dateText(first.time)}, outside these nights. `, h("a.stay", { href: addressOf({ range }) }, "Show it"));
}

async function seriesContent(item, metric) {
  const { points: all, levels } = await loadSeries(item, metric);
  const range = chosenRange();
  const points = all.filter(({ time }) => isInRange(time, range));
  if (!points.length) return { stops: [] };

  const findings = item.findings.filter((one) => one.metric === metric && isInRange(one.first.time, range));
  const youngSince = findings.find(({ status }) => status === "unconfirmed")?.first.time ?? Infinity;
  const spikes = points.filter(({ spike, time }) => spike && time < youngSince);
  const usual = points.filter(({ spike, time }) => !spike || time >= youngSince);
  // A few spikes are drawn at the edge, so that they do not flatten the rest. A second mode is not.
  const scaled = spikes.length > points.length / 8 ? points : usual;
  const { size, unit, yaxis, low, high } = valueAxis(metric, scaled.map(({ value }) => value));

  const traces = [
    ...levels.flatMap((corners) => levelTraces(corners, size)),
    trace(usual, ({ value }) => value / size, {
      mode: points.length > 120 ? "lines" : "lines+markers",
      line: { color: color("text", "b0"), width: 1.2, shape: metric.noisy ? "linear" : "hv" },
      marker: { color: color("text"), size: points.length > 40 ? 3.5 : 5 },
    }),
    trace(spikes, ({ value }) => Math.min(Math.max(value, low), high) / size, {
      mode: "markers",
      cliponaxis: false,
      marker: { color: color("quiet"), size: 7, symbol: spikes.map(({ value }) => spikeSymbol(value, low, high)) },
    }),
  ];
  const marks = findings.map((one) => findingMarks(one, range));
  const accepted = item.acceptances.filter((one) => one.metric === metric.name);
  const nightly = Map.groupBy(all, ({ time }) => dateText(time));
  return {
    range,
    traces,
    yaxis,
    shapes: [...marks.flatMap(({ shapes }) => shapes), ...accepted.map(({ time }) => upright(Date.parse(time), "purple"))],
    // Labels crowd each other, so only the shifts that matter most get one.
    annotations: [unitLabel(unit), ...marks.sort((a, b) => b.urgent - a.urgent).slice(0, 3).map(({ label }) => label)],
    stops: points.map((point) => ({
      time: point.time,
      marked: findings.some(({ first }) => first === point.run),
      describe: () => describePoint(metric, point, nightly.get(dateText(point.time)), youngSince),
    })),
  };
}

function spikeSymbol(value, low, high) {
  if (value > high) return "triangle-up-open";
  return value < low ? "triangle-down-open" : "circle-open";
}

function levelTraces(corners, size) {
  const edge = { mode: "lines", line: { width: 0 } };
  return [
    trace(corners, ({ level, noise }) => level / (1 + 2 * noise) / size, edge),
    trace(corners, ({ level, noise }) => (level * (1 + 2 * noise)) / size, { ...edge, fill: "tonexty", fillcolor: color("blue", "26") }),
    trace(corners, ({ level }) => level / size, { mode: "lines", line: { color: color("blue"), width: 2 } }),
  ];
}

function upright(time, tone) {
  const x = plotTime(time);
  return { type: "line", yref: "paper", x0: x, x1: x, y0: 0, y1: 1, line: { color: color(tone), width: 1.5, dash: "dot" } };
}

/** A line on the likeliest night, and a shade over the nights in which the shift may lie. */
function findingMarks(finding, [from, to]) {
  const tone = TONES[finding.status];
  const [x0, x1] = [finding.surelyOld.time, finding.surelyNew.time].map(plotTime);
  const shade = { type: "rect", yref: "paper", x0, x1, y0: 0, y1: 1, fillcolor: color(tone, "22"), line: { width: 0 }, layer: "below" };
  const label = {
    text: finding.change,
    x: plotTime(finding.first.time),
    xanchor: labelAnchor((finding.first.time - from) / (to - from)),
    yref: "paper",
    y: 1,
    yanchor: "bottom",
    showarrow: false,
    font: { color: color(tone), weight: 600 },
  };
  return { shapes: [shade, upright(finding.first.time, tone)], label, urgent: UNRESOLVED.includes(finding.status) };
}

/** Keep a label inside the chart, and clear of the unit at its left edge. */
function labelAnchor(share) {
  if (share < 0.1) return "left";
  return share > 0.9 ? "right" : "center";
}

function describePoint(metric, point, ofItsNight, youngSince) {
  const clock = plotTime(point.time).slice(11, 16);
  return joined([
    h("b", `${dateText(point.time)}: ${figureText(metric, point.value)}`),
    ofItsNight.length > 1 && badge("quiet", `run ${ofItsNight.indexOf(point) + 1} of ${ofItsNight.length} that night, ${clock} UTC`),
    point.time >= youngSince && badge("amber", "unconfirmed"),
    point.spike && point.time < youngSince && badge("quiet", "set aside"),
    ...runFacts(point.run),
  ]);
}

const CHART_KEY =
  "Blue is the fitted level, with twice the noise either side. Hollow marks are spikes, which are set aside. " +
  "A dotted line is a shift, shaded over the nights in which it may lie. " +
  (TOUCH_ONLY ? "Tap a night to read it." : "Point at a night to read it, click to hold it (Esc lets go), and drag to zoom.");

function chartsView(items) {
  const metric = chosenMetric(items);
  const troubles = chosenFindings(items).filter((one) => one.metric === metric && UNRESOLVED.includes(one.status));
  const causes = byCause(troubles);
  // One series of each cause comes first, so that a wide cause does not push the others off the page.
  const urgent = [...causes.map(([lead]) => lead), ...troubles].map(({ item }) => item);
  const measured = items.filter((item) => item.latest[metric.name]).sort((a, b) => Boolean(a.absence) - Boolean(b.absence));
  const card = (item) => seriesCard(item, metric, itemLink(item, metric), item.source.label);
  return [
    metricChoice(items, metric),
    metric === TIME && meansSection(),
    section("charts", metric.title, [...new Set([...urgent, ...measured])], CHART_KEY, (rows, id) => cardGrid(id, rows, 12, card)) ??
      emptyNote(`${metric.title} was never measured`),
  ];
}

function meansSection() {
  const explanation = "Of each suite's times, with the change over the chosen nights. A benchmark that joins or leaves does not move it.";
  return section("means", "Geometric means", chosenItems(data.means), explanation, (rows, id) => cardGrid(id, rows, 3, meanCard, "div.cards.fill"));
}

function meanCard(mean) {
  const range = chosenRange();
  const values = unpackSeries(mean.series).points.filter(({ time }) => isInRange(time, range)).map(({ value }) => value);
  // Medians of three nights, so that one spike is not taken for the change.
  const nights = values.length >= 6 ? 3 : 1;
  const [before, after] = [values.slice(0, nights), values.slice(-nights)].map((end) => end.sort((a, b) => a - b)[nights >> 1]);
  const size = values.length > 1 && h(`div.size.${ratioTone(TIME, after / before)}`, h("b", percentText(after / before)));
  const href = viewAddress("charts", { search: `${mean.name}/`, config: mean.source.config, machine: mean.source.machine });
  const title = h("div", h("a.name", { href }, mean.name), h("p.quiet", `${mean.source.label} · ${counted(mean.benchmarks, mean.unchecked ? "unchecked benchmark" : "benchmark")}`));
  return h("figure.card.mean", h("figcaption", title, size), seriesChart(mean, TIME));
}

/** The metric that was picked, or is in the filters, or else the first that any of the items has. */
function chosenMetric(items) {
  return metrics.get(state.shown) ?? metrics.get(state.metric) ?? metricsOf(items)[0] ?? TIME;
}

function metricsOf(items) {
  return data.metrics.filter((metric) => items.some((item) => item.latest[metric.name]));
}

function metricChoice(items, current) {
  const links = metricsOf(items).map((metric) =>
    h("a.stay", { href: addressOf({ shown: metric.name, metric: "" }), "aria-current": metric === current }, metric.title),
  );
  return links.length > 0 && h("p.pills", links);
}

function seriesCard(item, metric, title, subtitle) {
  const worst = item.findings.find((one) => one.metric === metric && UNRESOLVED.includes(one.status));
  const badges = [worst && statusBadge(worst), ...seriesBadges(item, metric)];
  const caption = h("figcaption", h("div", title, h("p.quiet", subtitle)), h("div.badges", badges));
  return h("figure.card", caption, seriesChart(item, metric));
}

function seriesBadges(item, metric) {
  return [
    item.absence && badge(isMissing(item) ? "amber" : "quiet", absenceText(item)),
    !item.latest[metric.name].judged && badge("quiet", "too few nights to judge"),
    ranUnchecked(item) && badge("quiet", "output unchecked"),
  ];
}

function benchmarkView() {
  const namesakes = data.items.filter(({ name }) => name === state.name);
  const item = namesakes.find(({ source }) => source.id === state.source);
  if (!item) return h("p.empty", `This history has no ${state.name} under ${state.source}.`);
  const measured = metricsOf([item]);
  const metric = measured.find(({ name }) => name === state.shown) ?? measured[0];
  const rivals = namesakes.filter((other) => other !== item && other.latest[metric?.name]);
  const otherCard = (other) => {
    const title = h("a.name", { href: addressOf({ shown: other.name }) }, other.title);
    return seriesCard(item, other, title, "");
  };
  return [
    h("section", { id: "benchmark" }, h("h2.name", item.name), h("p.quiet", item.source.id), metricChoice([item], metric), metric && mainChart(item, metric)),
    section("shifts", "Shifts", [...item.findings].sort((a, b) => b.first.time - a.first.time), LEVELS_KEY, (rows, id) =>
      cardGrid(id, rows, 6, (finding) => findingCard([finding], { withChart: false }), "div.cards.fill"),
    ),
    section("acceptances", "Accepted", item.acceptances, "", (rows, id) => acceptanceTable(rows.map((one) => ({ item, ...one })), id)),
    rivals.length > 0 && h("section", h("h2", "Beside other configs"), overlay([item, ...rivals], metric)),
    section("metrics", "Other metrics", measured.filter((other) => other !== metric), "", (rows, id) => cardGrid(id, rows, 12, otherCard)),
    section("outcomes", "Outcomes", [...item.spans].reverse(), "", (rows, id) => spanTable(item, rows, id)),
  ];
}

function mainChart(item, metric) {
  const finding = item.findings.find((one) => one.metric === metric && UNRESOLVED.includes(one.status));
  const caption = h("figcaption", h("b", metric.title), h("div.badges", finding && statusBadge(finding), seriesBadges(item, metric)));
  const drawn = seriesChart(item, metric, { tall: true });
  return h("figure.card", caption, drawn, finding && outOfRangeNote(finding), h("p.quiet.small", CHART_KEY));
}
