// Charts over nights. Plotly draws them. Pointing, tapping and the arrow keys pick a night, and
// what is known about it is written below the chart, where its link can be reached.

const MARGIN = { l: 54, r: 10, t: 20, b: 26 };
const LINE_COLORS = ["blue", "orange", "green", "purple", "red", "teal", "amber", "quiet"];
const FINGER_PIXELS = 14;
const CLICK_PIXELS = 6; // A press that moves further is a drag.
const TOUCH_ONLY = matchMedia("(hover: none)").matches;

function color(name, opacity = "") {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim() + opacity;
}

/** Plotly would show a number of milliseconds in the reader's zone, and nights are UTC. */
function plotTime(time) {
  return new Date(time).toISOString().slice(0, 19);
}

function trace(points, valueOf, style) {
  return { type: "scatter", x: points.map(({ time }) => plotTime(time)), y: points.map(valueOf), ...style };
}

let lastDrawn = plotlyLoaded;

/** Charts take turns, so that each shows, and the page answers, before the next is drawn. */
function drawInTurn(drawer) {
  const pause = () => new Promise((resolve) => setTimeout(resolve));
  lastDrawn = lastDrawn.then(drawer).catch(reportError).then(pause);
}

const drawers = new WeakMap();
const nearTheScreen = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      nearTheScreen.unobserve(target);
      drawInTurn(drawers.get(target));
    }
  },
  { rootMargin: "200px" },
);

/**
 * Return a chart that is drawn when it comes near the screen.
 *
 * `prepare` resolves to {range, traces, yaxis, shapes, annotations, stops}. A stop is a time that
 * can be picked, with a function that describes it. A `marked` one draws a nearby tap to itself.
 * `lines` is the room to keep for that text, so that the page does not move as charts are drawn.
 */
function chart(label, prepare, { tall = false, lines = 2 } = {}) {
  const plot = h("div.plot");
  const frame = h("div.frame", { tabindex: 0, role: "group", "aria-label": `${label}. Arrow keys pick a night.` }, plot);
  const readout = h("p.readout", { "aria-live": "off", style: `min-height: ${lines}lh` });
  const whole = h(tall ? "div.chart.tall" : "div.chart", frame, readout);
  drawers.set(whole, async () => {
    if (!whole.isConnected) return; // The view changed while this chart waited for its turn.
    const content = await prepare();
    if (!whole.isConnected) return;
    if (!content.stops.length) {
      fill(frame, h("p.empty", "Nothing in these nights."));
      return;
    }
    await draw(plot, content);
    letNightsBePicked(frame, readout, content);
  });
  nearTheScreen.observe(whole);
  return whole;
}

async function draw(plot, { range, traces, yaxis, shapes = [], annotations = [] }) {
  const axis = { gridcolor: color("grid"), zeroline: false, automargin: false };
  const nights = (range[1] - range[0]) / DAY;
  const ticks = Math.floor(plot.clientWidth / 90);
  const layout = {
    margin: MARGIN,
    font: { family: "system-ui, sans-serif", size: 12, color: color("quiet") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: false,
    xaxis: {
      ...axis,
      type: "date",
      range: range.map(plotTime),
      tickformat: nights > 300 ? "%b %Y" : "%b %-d",
      ...(nights <= ticks ? { dtick: DAY } : { nticks: ticks + 1 }),
    },
    yaxis: { ...axis, fixedrange: true, nticks: 6, ticklabelstandoff: 4, ...yaxis },
    shapes,
    annotations,
  };
  // On a touch screen a drag must scroll the page, so there the range is chosen in the filters.
  const config = { displayModeBar: false, doubleClick: false, showTips: false, responsive: true, staticPlot: TOUCH_ONLY };
  await Plotly.newPlot(plot, traces, layout, config);
  plot.on("plotly_relayout", (change) => {
    const ends = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    if (ends.every(Boolean)) go({ range: ends.map((end) => end.slice(0, 10)).join("..") });
  });
}

const heldNightShowers = new WeakMap();

function showHeldNight() {
  for (const frame of document.querySelectorAll(".frame")) heldNightShowers.get(frame)?.();
}

/** The pointer picks a night in passing. A click, a tap or a key holds it, in every chart. */
function letNightsBePicked(frame, readout, { range: [from, to], stops }) {
  const cursor = h("div.cursor");
  cursor.style.inset = `${MARGIN.t}px auto ${MARGIN.b}px`;
  const stepper = (label, text, step) => h("button", { type: "button", "aria-label": label, onclick: () => hold(picked + step) }, text);
  frame.append(cursor);
  if (TOUCH_ONLY) readout.before(h("div.steppers", stepper("Night before", "←", -1), stepper("Night after", "→", 1)));
  let picked;

  function pick(index) {
    picked = index;
    const share = (stops[picked].time - from) / (to - from);
    cursor.style.left = `calc(${MARGIN.l}px + ${share} * (100% - ${MARGIN.l + MARGIN.r}px))`;
    cursor.classList.toggle("held", Boolean(state.night));
    fill(readout, stops[picked].describe());
  }
  function nearest(time) {
    const distances = stops.map((stop) => Math.abs(stop.time - time));
    return distances.indexOf(Math.min(...distances));
  }
  function under({ clientX, pointerType }) {
    const { left, width } = frame.getBoundingClientRect();
    const perPixel = (to - from) / (width - MARGIN.l - MARGIN.r);
    const time = from + perPixel * (clientX - left - MARGIN.l);
    // On a phone, a finger covers several nights.
    const reach = pointerType === "touch" && FINGER_PIXELS * perPixel > DAY ? FINGER_PIXELS * perPixel : 0;
    return nearest(stops.find((stop) => stop.marked && Math.abs(stop.time - time) < reach)?.time ?? time);
  }
  function hold(index) {
    go({ night: plotTime(stops[Math.min(Math.max(index, 0), stops.length - 1)].time) }, { replace: true });
  }
  function showHeld() {
    const held = Date.parse(`${state.night}Z`);
    pick(Number.isNaN(held) ? stops.length - 1 : nearest(held));
  }

  frame.onpointermove = (event) => state.night || event.pointerType === "touch" || pick(under(event));
  frame.onpointerdown = (down) => {
    // Plotly covers the whole page during a press, so its end is not the frame's to hear.
    document.onpointerup = (up) => {
      document.onpointerup = null;
      if (down.button || Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY) > CLICK_PIXELS) return;
      if (state.night && under(down) === picked && down.pointerType === "mouse") releaseNight();
      else hold(under(down));
    };
  };
  frame.onfocus = () => readout.setAttribute("aria-live", "polite");
  frame.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, Home: -stops.length, End: stops.length }[event.key];
    if (!step || event.altKey) return;
    event.preventDefault();
    hold(picked + step);
  };
  heldNightShowers.set(frame, showHeld);
  showHeld();
}

function releaseNight() {
  if (state.night) go({ night: "" }, { replace: true });
}

function forgetCharts(holder) {
  nearTheScreen.disconnect();
  for (const plot of holder.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
}

/** Return a vertical axis for these values, and the divisor that puts a value on it. */
function valueAxis(metric, values) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const [size, unit] = displayUnit(metric, most);
  if (least > 0 && most / least > 20) {
    const range = [least / 1.5, most * 1.5].map((value) => Math.log10(value / size));
    return { size, unit, yaxis: { type: "log", range, dtick: 1, exponentformat: "e" }, low: least, high: most };
  }
  const margin = Math.max((most - least) * 0.12, most * 0.01, { count: 0.6, ratio: most * 0.2 }[metric.unit] ?? 0) || 1;
  const yaxis = { range: [(least - margin) / size, (most + margin) / size], exponentformat: "SI" };
  if (metric.unit === "ratio") yaxis.tickformat = ".1e";
  if (metric.unit === "count" && most - least + 2 * margin < 7) Object.assign(yaxis, { dtick: 1, tickformat: ",d" });
  return { size, unit, yaxis, low: least - margin * 0.8, high: most + margin * 0.8 };
}

function unitLabel(unit) {
  return { text: unit, xref: "paper", yref: "paper", x: 0, y: 1, xanchor: "right", yanchor: "bottom", showarrow: false };
}

function runFacts(run) {
  return [
    run.compiler && `compiler ${run.compiler}`,
    commitText(run.commit, run.job),
    jobLink(run.job),
    run.unfinished && badge("amber", "unfinished run"),
  ];
}

function legend(labels) {
  const keys = labels.map((label, index) => h("span", swatch(index), label));
  return h("p.legend", keys);
}

function lineColor(index) {
  return color(LINE_COLORS[index % LINE_COLORS.length]);
}

function swatch(index) {
  return h("i.swatch", { style: `background: ${lineColor(index)}` });
}
