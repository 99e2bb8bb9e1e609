// Speed against arithmetic intensity, under the device's measured ceilings.

import { chart, grid, guide, legend, line, ticks } from "charts.js";
import { ceilingsOf } from "data.js";
import { heading, paragraph } from "dom.js";
import * as format from "format.js";
import { chooseRows, contendersIn, latest, NO_RUNS, pointsOf, rateFor, sourceOf } from "latest.js";
import { caseTitle } from "names.js";
import { table } from "table.js";

const intensity = (row) => row.flops / row.bytes;
const bitsOf = (row) => row.type.replace(/\D/g, "");

export default async function roofline(state) {
  if (latest.length === 0) return paragraph(NO_RUNS);
  const rows = chooseRows(state, { everySuite: true, oneType: true }).filter(
    (row) => row.bytes > 0,
  );
  if (rows.length === 0) return paragraph("These cases do not say how many bytes they move.");
  const ceilings = rows[0].run.kind === "cpu" ? null : await ceilingsOf(state.chosen.device);
  const contenders = contendersIn(rows);
  const rate = rateFor(rows, { flops: true });
  // A kernel can beat the large product and the large read, so the roof is the best rate of any.
  const bits = bitsOf(rows[0]);
  if (ceilings && bits !== "16") ceilings.teraflops = 0; // The product is in 16 bits.
  for (const row of ceilings ? latest.filter((r) => r.device === state.chosen.device) : []) {
    for (const result of bitsOf(row) === bits ? [row.ours, ...row.peers] : []) {
      ceilings.teraflops = Math.max(ceilings.teraflops, row.flops / result.median / 1e3);
      const bytes = result.peer ? (result.kv_bytes ?? row.bytes) : row.bytes;
      ceilings.terabytes = Math.max(ceilings.terabytes, bytes / result.median / 1e3);
    }
  }
  const roof = (x) => Math.min(ceilings.teraflops, x * ceilings.terabytes);

  const place = (row, result) => ({ x: intensity(row), y: rate.of(row, result) });
  const traces = contenders.map((c) =>
    line(pointsOf(rows, c, place), c.colour, { joined: false, size: c.peer ? 6 : 9 }),
  );
  let about = "No ceilings have been measured on this device; the ladder's profile records them.";
  if (ceilings) {
    const ridge = ceilings.teraflops / ceilings.terabytes;
    const all = [ridge, ...rows.map(intensity)];
    const corners = [Math.min(...all) / 1.5, ridge, Math.max(...all) * 1.5];
    traces.unshift(guide(corners, corners.map(roof)));
    about =
      `The dashed roof is the best that anything has reached on this card in ${bits} bits: ` +
      `${format.digits(1e3 * ceilings.terabytes)} GB/s and ${format.digits(ceilings.teraflops)} TFLOP/s. ` +
      "It counts every kernel here, a large read, and in 16 bits a large matrix product.";
  }
  const columns = [
    { title: "Case", value: caseTitle },
    { title: "FLOP per byte", value: intensity, format: format.digits },
    { title: rate.unit, value: (row) => rate.of(row, row.ours), format: format.digits },
    {
      title: "Share of the roof",
      unit: "%",
      value: (row) => ceilings && (100 * rate.of(row, row.ours)) / roof(intensity(row)),
      format: format.percent,
    },
  ];
  const decades = Array.from({ length: 13 }, (_, i) => i - 6);
  const marks = ticks(
    decades.flatMap((power) => [Number(`1e${power}`), Number(`3e${power}`)]),
    String,
  );
  const axes = {
    x: { title: "FLOP per byte of input and output", log: true, ...marks },
    y: { title: rate.unit, log: true, ...marks },
    height: 420,
  };
  return [
    heading("Roofline"),
    paragraph(about),
    legend(contenders.map(({ title, colour }) => [title, colour])),
    grid(chart("Speed against arithmetic intensity", traces, axes)),
    table("Cases", columns, rows, { source: sourceOf }),
  ];
}
