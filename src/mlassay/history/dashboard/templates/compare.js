// Configs and stacks side by side: an overlay of one benchmark, and the ratios of all.

function compareView() {
  const items = searchedItems().filter((item) => !item.absence || isMissing(item));
  const metric = chosenMetric(items);
  const measured = items.filter((item) => item.latest[metric.name]);
  const bySource = Map.groupBy(measured, ({ source }) => source);
  const available = [...bySource.keys()].sort((a, b) => bySource.get(b).length - bySource.get(a).length);
  const chosen = available.filter(isChosenSource);
  const baseline = available.find(({ id }) => id === state.baseline) ?? chosen[0];
  const against = (others) => {
    const sources = [baseline, ...others.filter((source) => source !== baseline)];
    const rows = [...Map.groupBy(measured, ({ name }) => name)]
      .map(([name, its]) => ({ name, items: sources.map((source) => its.find((item) => item.source === source)) }))
      .filter((row) => row.items[0] && row.items.slice(1).some(Boolean));
    return { sources, rows };
  };
  // The filters choose what is set against the baseline, unless they leave it alone.
  const isAlone = !against(chosen).rows.length;
  const { sources, rows } = against(isAlone ? available : chosen);
  const choices = available.map(({ id, label }) => [id, label]);
  const baselines = baseline && select("Baseline", choices, baseline.id, (id) => go({ baseline: id }));
  const controls = h("div.controls", metricChoice(items, metric), baselines && h("label.inline", "Baseline", baselines));
  if (!rows.length) return [controls, emptyNote(`No benchmark has its ${metric.label} under two configs`)];

  // The widest gap is the most telling.
  rows.sort((one, other) => widestGap(other.items, metric) - widestGap(one.items, metric));
  const shown = rows.find(({ name }) => name === state.name) ?? rows[0];
  const median = metric.noisy ? "Each is the median of the last three runs. " : "";
  const explanation = `${median}Beside it is its ratio to the baseline. The widest gaps come first. Pick a benchmark to overlay it.`;
  return [
    controls,
    isAlone && h("p.notice", `The filters leave nothing to set against ${baseline.label}, so all other configs are shown.`),
    section("ratios", `${metric.title}, latest`, rows, explanation, (_, id) => ratioTable(id, rows, sources, metric)),
    h("section", { id: "overlaid" }, h("h2.name", shown.name), overlay(shown.items.filter(Boolean), metric)),
  ];
}

function widestGap(items, metric) {
  const logs = items.filter(Boolean).map((item) => Math.log(item.latest[metric.name].value));
  return Math.max(...logs) - Math.min(...logs) || 0;
}

function ratioTable(id, rows, sources, metric) {
  const ratio = ({ items }, column) => items[column]?.latest[metric.name].value / items[0].latest[metric.name].value;
  function cell(row, column) {
    if (row.items === undefined) return column > 0 && meanRatio(metric, row.over.map((one) => ratio(one, column)));
    const item = row.items[column];
    if (!item) return null;
    const stale = item.absence && h("p.quiet", `as of ${item.absence.lastNight}`);
    return [figureText(metric, item.latest[metric.name].value), column > 0 && [" ", ratioBadge(metric, ratio(row, column))], stale];
  }
  const title = ({ name, items }) => (items ? h("a.name", { href: addressOf({ name }), "data-to": "overlaid" }, name) : h("b", name));
  const columns = sources
    .map((source, column) => [source.label, (row) => cell(row, column), "figure"])
    .filter((_, column) => rows.some(({ items }) => items[column]));
  const apart = ({ items }) => metric === TIME && items.some((item) => item && ranUnchecked(item));
  const means = [
    { name: "Geometric mean", over: rows.filter((row) => !apart(row)) },
    { name: "Geometric mean of the unchecked", over: rows.filter(apart) },
  ].filter(({ over }) => over.length);
  return table(id, [...means, ...rows], [["Benchmark", title, "title"], ...columns], 10);
}

function meanRatio(metric, ratios) {
  const known = ratios.filter((ratio) => ratio > 0 && ratio < Infinity);
  return known.length > 0 && [h("span.quiet", `of ${number(known.length)} `), ratioBadge(metric, geometricMean(known))];
}

function ratioBadge(metric, ratio) {
  return Number.isFinite(ratio) && badge(ratioTone(metric, ratio), ratioText(ratio));
}

function ratioTone(metric, ratio) {
  if (Math.abs(ratio - 1) <= metric.slack) return "quiet";
  return ratio > 1 === (metric.worse === "higher") ? "red" : "green";
}

/** Draw the items on one scale, and beside that their ratios to the first, night by night. */
function overlay(items, metric) {
  const oneMachine = items.every(({ source }) => source.machine === items[0].source.machine);
  const labels = items.map(({ source }) => (oneMachine ? source.label : source.id));
  const load = async () => {
    const all = await Promise.all(items.map((item) => loadSeries(item, metric)));
    const range = chosenRange();
    // Of two runs in a night, the later one is compared.
    const byNight = all.map(({ points }) => new Map(points.filter(({ time }) => isInRange(time, range)).map((point) => [dateText(point.time), point])));
    const dates = [...new Set(byNight.flatMap((points) => [...points.keys()]))].sort();
    return { range, labels, nights: dates.map((date) => ({ time: Date.parse(date) + DAY / 2, points: byNight.map((points) => points.get(date)) })) };
  };
  const card = (title, content) => h("figure.card", h("figcaption", h("b", title)), chart(title, async () => content(await load(), metric), { tall: true, lines: items.length + 1 }));
  return [
    legend(labels),
    h("div.cards.fill.overlay", card(metric.title, overlayContent), card(`Ratio to ${labels[0]}`, ratioContent)),
  ];
}

function overlayContent({ range, labels, nights }, metric) {
  const values = nights.flatMap(({ points }) => points.filter(Boolean).map(({ value }) => value));
  const { size, unit, yaxis } = valueAxis(metric, values);
  const describe = ({ time, points }) => [
    h("b", dateText(time)),
    points.map((point, line) => point && h("span.line", swatch(line), joined([h("b", figureText(metric, point.value)), labels[line], ...runFacts(point.run)]))),
  ];
  return {
    range,
    yaxis,
    annotations: [unitLabel(unit)],
    traces: overlayTraces(nights, (point) => point.value / size),
    stops: nights.map((night) => ({ time: night.time, describe: () => describe(night) })),
  };
}

function ratioContent({ range, labels, nights }) {
  const shared = nights.filter(({ points: [baseline, ...others] }) => baseline?.value > 0 && others.some(Boolean));
  const describe = ({ time, points }) => [
    h("b", dateText(time)),
    points.map((point, line) => line > 0 && point && h("span.line", swatch(line), joined([h("b", ratioText(point.value / points[0].value)), labels[line]]))),
  ];
  return {
    range,
    yaxis: { ticksuffix: "×" },
    traces: overlayTraces(shared, (point, [baseline]) => point.value / baseline.value),
    stops: shared.map((night) => ({ time: night.time, describe: () => describe(night) })),
  };
}

function overlayTraces(nights, valueOf) {
  return (nights[0]?.points ?? []).map((_, line) =>
    trace(nights.filter(({ points }) => points[line]), ({ points }) => valueOf(points[line], points), {
      mode: nights.length > 40 ? "lines" : "lines+markers",
      line: { color: lineColor(line), width: 1.8 },
    }),
  );
}
