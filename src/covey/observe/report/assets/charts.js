// The curves, drawn by uPlot.

const EACH_REWARD = /^rewards\/(.*)\/mean$/;
// Title, what it tells, the metric, and its format. A metric's eval_ twin joins it.
const PANELS = [
  ["Reward", "The weighted sum. It should rise.", "reward"],
  ["KL to the teacher", "It should fall.", "teacher_kl"],
  ["Loss on demonstrations", "It should fall.", "demonstrations/loss"],
  ["Groups without signal", "Their rewards are all equal, so they teach nothing.", "frac_reward_zero_std", percent],
  ["Each reward", "Before its weight is applied.", EACH_REWARD],
  ["Completion length", "In tokens.", "completions/mean_length"],
  ["Cut off", "Completions that reached max_tokens.", "completions/clipped_ratio", percent],
  ["Reasoning length", "In tokens.", "completions/reasoning_length"],
  ["Answer length", "In tokens, outside the reasoning.", "completions/answer_length"],
  ["Never left the reasoning", "These replies have no answer.", "completions/unclosed_reasoning_ratio", percent],
  ["Entropy", "Near zero, the model has stopped exploring.", "entropy"],
  ["KL to the reference", "How far the model has moved.", "kl"],
  ["Gradient norm", "Before clipping. At zero, nothing is learned.", "grad_norm"],
  ["Tool calls that failed", "As a share of all calls.", "tools/failure_frequency", percent],
  ["Loss", "With rewards alone it stays near zero, even when learning.", "loss"],
  ["Sampler against trainer", "The gap in log-probs. It should be small.", "sampler_gap"],
];
const dark = matchMedia("(prefers-color-scheme: dark)");
const ink = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const plots = [];
dark.addEventListener("change", () => plots.forEach((plot) => plot.redraw(false, true)));

function curvesSection(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort();
  const shown = new Set();
  const charts = PANELS.flatMap(([title, note, metric, format]) => {
    const members = panelMembers(metric, names, runs.length === 1);
    members.forEach(({ name }) => shown.add(name));
    if (runs.length > 1) {
      const heading = (label) => (label === "training" ? title : `${title}: ${label}`);
      return members.map(({ name, label }) => metricChart(runs, name, heading(label), note, format));
    }
    const lines = members.map(({ name, label }, index) => ({ label, index, curve: runs[0].curves[name] }));
    return lines.length ? [chart(title, note, lines, format)] : [];
  });
  const rest = names.filter((name) => !shown.has(name));
  const width = Math.max(...runs.flatMap((run) => Object.values(run.curves).map((curve) => curve.width)));
  const thinning =
    width > 1
      ? `A point is the mean of up to ${whole(width)} steps${runs.length > 1 ? "" : ", and the band is their range"}. `
      : "";
  const others = () =>
    h(
      ".charts",
      rest.map((name) => metricChart(runs, name, name)),
    );
  return (
    names.length > 0 &&
    section(
      "curves",
      "Curves",
      `${thinning}Drag to zoom, and double-click to go back.`,
      h(".charts", charts),
      rest.length > 0 && folded(counted(rest.length, "other metric"), others),
    )
  );
}

function panelMembers(metric, names, isSingle) {
  if (metric === EACH_REWARD) {
    const rewards = names.filter((name) => metric.test(name)).map((name) => ({ name, label: name.match(metric)[1] }));
    return rewards.length > 1 ? rewards : [];
  }
  // A held-out group is usually one completion, which has no spread to speak of.
  const hasTwin = isSingle ? metric !== "frac_reward_zero_std" : metric === "reward";
  const members = [{ name: metric, label: "training" }, hasTwin && { name: `eval_${metric}`, label: "held-out" }];
  return members.filter(({ name }) => names.includes(name));
}

function metricChart(runs, name, title, note, format) {
  const lines = runs.map((run, index) => ({
    label: runs.length > 1 ? run.name : "value",
    index,
    curve: run.curves[name],
  }));
  return chart(
    title,
    note,
    lines.filter((line) => line.curve),
    format,
    runs.length === 1,
  );
}

function chart(title, note, lines, format = number, hasBands = true) {
  const holder = h(".plot");
  const readings = lines.map(() => h("b"));
  const at = h("span.at");
  const legend = h(
    ".legend",
    lines.map((line, place) => keyed(line.index, `${line.label} `, readings[place])),
    at,
  );
  const read = (step) => {
    at.textContent = step == null ? "" : `step ${whole(step)}`;
    lines.forEach(({ curve }, place) => {
      const latest = curve.steps.findLastIndex((each) => each <= (step ?? Infinity));
      readings[place].textContent = format(curve.mean[latest]);
    });
  };
  read(null);
  let plot;
  new ResizeObserver(() => {
    const size = { width: holder.clientWidth, height: holder.clientHeight };
    if (plot) plot.setSize(size);
    else if (size.width) plots.push((plot = draw(holder, size, lines, format, hasBands, read)));
  }).observe(holder);
  return h("figure.card", h("h3", title), note && h("p.note", note), holder, legend);
}

function draw(holder, size, lines, format, hasBands, read) {
  const series = [
    {},
    ...lines.map(({ index, curve }) => {
      const stroke = () => ink(colour(index));
      // A value with no neighbour makes no line, so it needs a dot.
      const isAlone = curve.mean.some(
        (value, at) => value != null && curve.mean[at - 1] == null && curve.mean[at + 1] == null,
      );
      return { stroke, width: 1.75, points: { show: isAlone || curve.steps.length <= 30, size: 5, fill: stroke } };
    }),
  ];
  const tables = lines.map(({ curve }) => [curve.steps, curve.mean]);
  const bands = [];
  for (const { index, curve } of lines.filter((line) => hasBands && line.curve.low)) {
    bands.push({ series: [series.length, series.length + 1], fill: () => `${ink(colour(index))}26` });
    series.push(...[0, 1].map(() => ({ stroke: "transparent", width: 0.1, points: { show: false } })));
    tables.push([curve.steps, curve.high, curve.low]);
  }
  const axis = { stroke: () => ink("faint"), font: "11px system-ui, sans-serif", ticks: { show: false }, gap: 7 };
  const steps = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
  const range = (_, low, high) => {
    if (format === percent) return [0, 1];
    return low === 0 && high === 0 ? [0, 1] : uPlot.rangeNum(low, high, 0.1, true);
  };
  const options = {
    ...size,
    series,
    bands,
    padding: [8, 24, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, sync: { key: "steps" } },
    scales: {
      x: { time: false, range: (_, low, high) => (low === high ? [low - 1, high + 1] : [low, high]) },
      y: { range },
    },
    axes: [
      { ...axis, size: 24, incrs: steps, grid: { show: false }, values: (_, ticks) => ticks.map(whole) },
      {
        ...axis,
        size: 54,
        space: 28,
        grid: { stroke: () => ink("line"), width: 1 },
        values: (_, ticks) => ticks.map((tick) => format(tick, 4)),
      },
    ],
    hooks: { setCursor: [(plot) => read(plot.data[0][plot.cursor.idx])] },
  };
  return new uPlot(options, uPlot.join(tables), holder);
}
