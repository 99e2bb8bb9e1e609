// Peak memory against length, for Tilewise and for unfused attention.

import { chart, grid, legend, line, ticks } from "charts.js";
import { heading, paragraph } from "dom.js";
import * as format from "format.js";
import { PALETTE } from "names.js";
import { chooseLadder, NO_PROFILE } from "profiles.js";
import { table } from "table.js";

const CURVES = [
  { title: "Tilewise", field: "tilewise_bytes", colour: PALETTE[0] },
  { title: "Unfused", field: "unfused_bytes", colour: PALETTE[1] },
];

export default async function memory(state) {
  const ladder = await chooseLadder(state);
  if (!ladder?.memory.length) return paragraph(NO_PROFILE);
  const rows = ladder.memory;

  const traces = CURVES.map(({ title, field, colour }) => {
    const point = (row) => ({
      x: row.length,
      y: row[field],
      source: ladder.source(
        `${title}: ${format.bytes(row[field])} at length ${format.length(row.length)}`,
      ),
    });
    return line(rows.filter((row) => row[field] != null).map(point), colour);
  });
  const full = rows.find((row) => row.unfused_bytes == null);
  const axes = {
    x: {
      title: "Sequence length",
      log: true,
      ...ticks(
        rows.map((row) => row.length),
        format.length,
      ),
    },
    y: {
      title: "Peak memory",
      log: true,
      ...ticks(
        [14, 17, 20, 23, 26, 29, 32, 35, 38].map((p) => 2 ** p),
        format.bytes,
      ),
    },
    markers: full ? [{ x: full.length, text: "Unfused runs out", colour: PALETTE[4] }] : [],
    height: 380,
  };
  const columns = [
    { title: "Length", value: (row) => row.length, format: format.length },
    ...CURVES.map(({ title, field }) => ({
      title,
      unit: "bytes",
      value: (row) => row[field],
      format: format.bytes,
      absent: "out of memory",
    })),
    {
      title: "Unfused needs",
      value: (row) =>
        row.unfused_bytes && row.tilewise_bytes ? row.unfused_bytes / row.tilewise_bytes : null,
      format: format.times,
    },
  ];
  const source = (row) => ladder.source(`Length ${format.length(row.length)}`);
  return [
    ladder.age,
    heading("Memory against length"),
    paragraph(
      "Unfused attention stores a score for every query and key, so its memory grows with the square of the length. ",
      full && `On this card it runs out at ${format.length(full.length)}.`,
    ),
    legend(CURVES.map(({ title, colour }) => [title, colour])),
    grid(chart("Peak memory", traces, axes)),
    table("Lengths", columns, rows, { source }),
  ];
}
