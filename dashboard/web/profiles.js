// The choice of a ladder's profile, which two views share.

import { ageOf } from "age.js";
import { index, loadPart, runById } from "data.js";
import { commitTitle } from "names.js";
import { ladderCommand } from "reproduce.js";

export const NO_PROFILE =
  "No run holds the ladder yet. python bench/profile_ladder.py measures it on an NVIDIA GPU.";

/** The chosen run's ladder, with `source(title)` for its points. Null if there is none. */
export async function chooseLadder(state) {
  const ids = index.runs
    .filter((run) => run.ladder)
    .map((run) => run.id)
    .reverse();
  if (ids.length === 0) return null;
  const title = (id) =>
    `${runById.get(id).device} · ${commitTitle(runById.get(id))} · ${runById.get(id).recorded}`;
  const run = runById.get(state.choose("run", "Run", ids, { title }));
  const { ladder } = await loadPart(run.id);
  return {
    ...ladder,
    age: ageOf(run),
    source: (text) => ({ title: text, run, command: ladderCommand(run) }),
  };
}
