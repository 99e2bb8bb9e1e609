// Says when a view's figures are older than the code that other runs have measured.

import { index } from "data.js";
import { notice } from "dom.js";
import { plural } from "format.js";
import { unique } from "lists.js";
import { commitTitle } from "names.js";

export function ageOf(run) {
  const later = index.runs.slice(index.runs.indexOf(run)).map((other) => other.sha);
  const commits = unique(later.filter((sha) => sha && sha !== run.sha)).length;
  if (commits === 0) return null;
  return notice(
    `This is of commit ${commitTitle(run)}, recorded on ${run.recorded.slice(0, 10)}. ` +
      `Other runs have measured ${plural(commits, "later commit")}, so it may be out of date.`,
  );
}
