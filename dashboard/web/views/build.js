// What the compiler made of each commit. None of it needs a GPU.

import { ageOf } from "age.js";
import { chart, grid, legend, line } from "charts.js";
import { commitAxis } from "commits.js";
import { index, loadPart } from "data.js";
import { heading, paragraph } from "dom.js";
import * as format from "format.js";
import { groupBy, preferring, unique } from "lists.js";
import { BACKENDS, commitTitle, PALETTE } from "names.js";
import { figuresCommand } from "reproduce.js";
import { table } from "table.js";

const USUAL_KERNEL = /^sm90_forward_bf16_d128_plain/;

const sourceOf = (run, title) => ({ title, run, command: figuresCommand(run) });

/** A curve is [colour, [[run's position, value], ...]]. A new compiler starts a new line. */
function byCommit(title, unit, curves, { x, axis }) {
  const traces = curves.flatMap(([colour, pairs]) => {
    const known = pairs.filter(([, value]) => value != null);
    return [...groupBy(known, ([at]) => index.runs[at].compiler).values()].map((stretch) => {
      const point = ([at, y]) => {
        const run = index.runs[at];
        const amount = `${Number.isInteger(y) ? y : format.digits(y)} ${unit}`;
        return { x: x(at), y, source: sourceOf(run, `${commitTitle(run)}: ${amount}`) };
      };
      return line(stretch.map(point), colour, { size: stretch.length > 100 ? 3 : 7 });
    });
  });
  if (traces.length === 0) return null;
  const most = traces.flatMap((trace) => trace.data).reduce((a, { y }) => Math.max(a, y), 4);
  return chart(title, traces, {
    x: axis,
    y: { title: unit, include: [0, 1.05 * most] },
    height: 200,
  });
}

function libraryCharts(builds, commits) {
  const curve = (value, colour = PALETTE[0]) => [colour, builds.map((b) => [b.run, value(b)])];
  // By backend, so that a line outlives the name of its source.
  const seconds = (build) =>
    new Map(Object.entries(build.compile_seconds).map(([name, s]) => [name.split(/[_/]/)[0], s]));
  const backends = unique(builds.flatMap((build) => [...seconds(build).keys()]));
  const colour = (i) => PALETTE[i % PALETTE.length];
  const timed = backends.map((name, i) => curve((build) => seconds(build).get(name), colour(i)));
  const oneSource = byCommit("Compile time of one source, uncached", "CPU seconds", timed, commits);
  oneSource?.append(legend(backends.map((name, i) => [name, colour(i)])));
  const whole = byCommit(
    "Build time, all compile jobs",
    "seconds",
    [curve((b) => b.build_seconds)],
    commits,
  );
  return [
    heading("The library by commit"),
    !whole &&
      paragraph("The whole build's time is recorded only when no compiler cache served it."),
    grid([
      byCommit("Binary size", "MiB", [curve((b) => b.library_bytes / 2 ** 20)], commits),
      oneSource,
      whole,
    ]),
  ];
}

function kernelTable(state, run, kernels) {
  const number = (title, name, show = String, unit) => ({
    title,
    unit,
    value: (k) => k[name],
    format: show,
  });
  const columns = [
    {
      title: "Kernel",
      value: (k) => k.kernel,
      link: (k) => state.with({ kernel: `${k.kernel} ${k.architecture}` }),
    },
    { title: "For", value: (k) => k.architecture },
    number("Registers", "registers"),
    {
      ...number("Spills", "spill_bytes", format.bytes, "bytes"),
      tone: (k) => k.spill_bytes > 0 && "warn",
    },
    number("Shared memory", "shared_bytes", format.bytes, "bytes"),
    number("Code size", "code_bytes", format.bytes, "bytes"),
    number("Waves", "occupancy_waves"),
    number("Loop: matrix instructions", "main_loop_matrix_instructions"),
    number("Loop: others", "main_loop_other_instructions"),
  ].filter((column) => kernels.some((kernel) => column.value(kernel) != null));
  const source = (kernel) => sourceOf(run, kernel.kernel);
  const note =
    "Registers are those at launch; sm90 then moves some from its producer to its consumers.";
  return table(`Kernels at ${commitTitle(run)}`, columns, kernels, {
    note: kernels[0].backend === "sm90" && note,
    source,
  });
}

export default async function build(state) {
  const { builds, kernels } = await loadPart(index.figures);
  if (builds.length === 0)
    return paragraph("No build has been measured yet. ci/dashboard does that.");
  const commits = commitAxis(builds.map((entry) => entry.run));
  const run = index.runs[builds.at(-1).run];
  const newest = (await loadPart(run.id)).figures.kernels;
  if (newest.length === 0) return libraryCharts(builds, commits);

  const backends = preferring(BACKENDS, unique(newest.map((kernel) => kernel.backend)));
  const shown = state.filter(newest, "backend", "Backend", backends);
  const names = shown.map((kernel) => `${kernel.kernel} ${kernel.architecture}`);
  const initial = names.find((name) => USUAL_KERNEL.test(name));
  const name = state.choose("kernel", "Kernel", names, { initial });
  const figure = (title, unit, column, size = 1) => {
    const pairs = kernels[name].map((row) => [row[0], row[column] && row[column] / size]);
    return byCommit(title, unit, [[PALETTE[0], pairs]], commits);
  };
  return [
    ageOf(run),
    heading(`${name.split(" ")[0]} by commit`),
    grid([
      figure("Registers", "per thread", 1),
      figure("Spills", "bytes", 2),
      figure("Shared memory", "KiB", 3, 1024),
    ]),
    libraryCharts(builds, commits),
    kernelTable(state, run, shown),
  ];
}
