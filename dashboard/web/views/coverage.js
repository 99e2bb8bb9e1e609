// What has really run where.

import { index } from "data.js";
import { table } from "table.js";

const STATUSES = new Map([
  ["measured", ["good", "Timed on this architecture."]],
  ["run on a newer card", ["warn", "Checked on a stand-in; speed unknown."]],
  ["run on an older card", ["warn", "Checked on a stand-in; speed unknown."]],
  ["emulated", ["bad", "Checked on the CPU; no speed is claimed."]],
  ["only compiled", ["bad", "No recorded run; no speed is claimed."]],
]);

export default function coverage() {
  const columns = [
    { title: "Backend", value: (row) => row.backend },
    { title: "Cards", value: (row) => row.cards },
    { title: "Status", value: (row) => row.status, tone: (row) => STATUSES.get(row.status)[0] },
    { title: "Architecture", value: (row) => row.architecture || "any" },
    { title: "Ran on", value: (row) => row.devices || null, prose: true },
    { title: "Meaning", value: (row) => STATUSES.get(row.status)[1], prose: true },
  ];
  const note = "A row rises above emulated or compiled only when a run file shows it.";
  return table("Coverage", columns, index.coverage, { note });
}
