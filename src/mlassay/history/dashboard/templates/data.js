// The page's data, as data.py wrote it, with its numbers turned back into references.

const data = JSON.parse(await unpack("index"));
const metrics = new Map(data.metrics.map((metric) => [metric.name, metric]));
const TIME = data.metrics[0];

for (const run of data.runs) run.time = Date.parse(run.time);
for (const source of data.sources) {
  source.id = [source.config, source.machine].filter(Boolean).join(" · ") || "no config";
  // Machines have long names, so a label has one only if the config alone would not do.
  const ambiguous = data.sources.some((other) => other !== source && other.config === source.config);
  source.label = (!ambiguous && source.config) || source.id;
  for (const night of source.nights) night.time = Date.parse(night.date);
}
data.items.forEach((item, place) => {
  item.place = place;
  item.source = data.sources[item.source];
  item.findings = [];
  item.spans = item.spans.map(([first, last, ending]) => ({ first, last, ...data.endings[ending] }));
  for (const [name, [value, run, judged]] of Object.entries(item.latest)) {
    item.latest[name] = { value, run: data.runs[run], judged };
  }
});
for (const mean of data.means) Object.assign(mean, { source: data.sources[mean.source], findings: [], acceptances: [] });
for (const [place, finding] of data.findings.entries()) {
  finding.place = place;
  finding.item = data.items[finding.item];
  finding.metric = metrics.get(finding.metric);
  for (const name of ["first", "surelyOld", "earliest", "surelyNew"]) finding[name] = data.runs[finding[name]];
  finding.item.findings.push(finding);
}

/** The start of the first and of the last night in the whole history. */
const [FIRST_NIGHT, LAST_NIGHT] = (() => {
  const times = [...data.runs, ...data.sources.flatMap((source) => source.nights)].map(({ time }) => time);
  times.sort((one, other) => one - other);
  return [times[0], times.at(-1)].map((time) => Date.parse(dateText(time ?? Date.now())));
})();

const chunks = new Map();

/** Return a series' points, oldest first, and the corners of its fitted levels. */
async function loadSeries(item, metric) {
  if (item.series) return unpackSeries(item.series); // A suite's mean has its one series with it.
  const chunk = Math.floor(item.place / data.itemsPerChunk);
  if (!chunks.has(chunk)) chunks.set(chunk, unpack(`chunk-${chunk}`).then(JSON.parse));
  return unpackSeries((await chunks.get(chunk))[item.place % data.itemsPerChunk][metric.name]);
}

function unpackSeries(packed) {
  let runNumber = 0;
  const points = packed.values.map((value, index) => {
    const run = data.runs[(runNumber += packed.runSteps[index])];
    return { time: run.time, value: value * 10 ** packed.exponent, run };
  });
  for (const index of packed.spikes) points[index].spike = true;
  const levels = packed.levels.map((corners) =>
    corners.map(([index, level, noise]) => ({ time: points[index].time, level, noise })),
  );
  return { points, levels };
}

function isRed(outcome) {
  return data.redOutcomes.includes(outcome);
}

/** How a test ended last, unless it has stopped ending at all. */
function currentEnding(item) {
  return item.absence && !item.absence.stillRuns ? null : item.spans.at(-1);
}

function isPass({ outcome }) {
  return outcome === "passed" || outcome === "flaky";
}

function isVerified(ending) {
  return isPass(ending) && ending.extent === "verified";
}

function isUnchecked(ending) {
  return isPass(ending) && ending.extent === "ran unchecked";
}

function ranUnchecked(item) {
  return item.spans.length > 0 && isUnchecked(item.spans.at(-1));
}

/** The first of the nights on which a test has ended as it does now. A skip says nothing new. */
function endingSince({ spans, source }) {
  const now = spans.at(-1);
  const telling = spans.filter(({ outcome }) => outcome !== "skipped" || now.outcome === "skipped");
  const isAlike = (span) => span.outcome === now.outcome && (isVerified(now) ? isVerified(span) : span.cause === now.cause);
  return source.nights[telling[telling.findLastIndex((span) => !isAlike(span)) + 1].first];
}

/** It has stopped reporting, and no one has said why. */
function isMissing(item) {
  return Boolean(item.absence && !item.absence.moved && item.absence.retired === null);
}
