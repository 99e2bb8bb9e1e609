// One problem solved in ever better ways, with the counters that explain each step.

import { barAxis, bars, chart, grid } from "charts.js";
import { heading, paragraph } from "dom.js";
import * as format from "format.js";
import { PALETTE } from "names.js";
import { chooseLadder, NO_PROFILE } from "profiles.js";
import { table } from "table.js";

// Two rungs have only the loop order of FlashAttention-1 and 2, and are not those kernels.
const nameOf = ({ name }) => name.replace(/^fa(\d)$/, "loop order $1");

const LEADING_STALLS = 3;

const COUNTERS = [
  {
    title: "Time",
    unit: "ns",
    value: (rung) => rung.seconds && 1e9 * rung.seconds,
    format: format.duration,
  },
  { title: "DRAM traffic", unit: "bytes", value: (rung) => rung.dram_bytes, format: format.bytes },
  {
    title: "Tensor-pipe use",
    unit: "%",
    value: (rung) => rung.tensor_pipe_percent,
    format: format.percent,
  },
  {
    title: "Excessive shared wavefronts",
    value: (rung) => rung.excessive_shared_wavefronts,
    format: format.count,
  },
  {
    title: "MIO-throttle stalls per issue",
    value: (rung) => rung.stalls.mio_throttle,
    format: (v) => v.toFixed(2),
  },
  {
    title: "Occupancy",
    unit: "%",
    value: (rung) => rung.occupancy_percent,
    format: format.percent,
  },
];

const leadingStalls = (rung) =>
  Object.entries(rung.stalls)
    .filter(([, warps]) => warps > 0)
    .sort((a, b) => b[1] - a[1])
    .slice(0, LEADING_STALLS)
    .map(([reason, warps]) => `${reason.replaceAll("_", " ")} ${warps.toFixed(2)}`)
    .join(", ");

function counterChart(ladder, counter) {
  const points = ladder.rungs.flatMap((rung, y) => {
    const x = counter.value(rung);
    if (x == null) return [];
    const label = counter.format(x);
    return [{ x, y, label, source: ladder.source(`${rung.title || rung.name}: ${label}`) }];
  });
  const axis = barAxis(points.map((point) => point.x));
  return chart(counter.title, [bars(points, PALETTE[0])], {
    x: { ...axis, hidden: true },
    y: { categories: ladder.rungs.map(nameOf) },
    height: 24 + 25 * ladder.rungs.length,
  });
}

export default async function ladderView(state) {
  const ladder = await chooseLadder(state);
  if (!ladder?.rungs.length) return paragraph(NO_PROFILE);
  const { problem, rungs } = ladder;
  const source = (rung) => ladder.source(rung.title || rung.name);
  const name = { title: "Rung", value: nameOf };
  const steps = [
    name,
    COUNTERS[0],
    {
      title: `Speed against ${rungs[0].name}`,
      value: (rung) => (rung.seconds && rungs[0].seconds ? rungs[0].seconds / rung.seconds : null),
      format: format.times,
    },
    { title: "Peak memory", unit: "bytes", value: (rung) => rung.peak_bytes, format: format.bytes },
    { title: "Error", value: (rung) => rung.error, format: format.error },
    { title: "What it is", value: (rung) => rung.title, prose: true },
  ];
  const stalls = { title: "Leading stalls, warps per issue", value: leadingStalls, prose: true };
  return [
    ladder.age,
    heading("The ladder"),
    paragraph(
      `One problem, solved in ${rungs.length} ways and profiled with Nsight Compute: ${problem.type}, ` +
        `batch ${problem.batch}, length ${format.length(problem.length)}, ${problem.heads} heads of ` +
        `size ${problem.head_size}, ${problem.causal ? "causal" : "no mask"}.`,
    ),
    table("Rungs", steps, rungs, { source }),
    grid(COUNTERS.map((counter) => counterChart(ladder, counter))),
    table("Counters", [name, ...COUNTERS.slice(1), stalls], rungs, { source }),
  ];
}
