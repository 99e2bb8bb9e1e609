// Tables, each of which exports as CSV.

import { element, heading, paragraph } from "dom.js";
import { showCommand } from "reproduce.js";

function csvCell(value) {
  if (value == null) return "";
  if (typeof value === "number") return String(Number(value.toPrecision(12)));
  // A spreadsheet would run text that starts like a formula.
  const text = /^\s*[=+\-@]|^[\t\r]/.test(value) ? `'${value}` : value;
  return `"${text.replaceAll('"', '""')}"`;
}

function download(title, columns, rows, source) {
  const exported = source
    ? [...columns, { title: "Command", value: (r) => source(r).command }]
    : columns;
  const lines = [
    exported.map((column) => (column.unit ? `${column.title} (${column.unit})` : column.title)),
    ...rows.map((row) => exported.map((column) => column.value(row))),
  ];
  const text = lines.map((cells) => `${cells.map(csvCell).join(",")}\r\n`).join("");
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  element("a", { href, download: `${title.toLowerCase().replace(/\W+/g, "-")}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function cell(column, row) {
  const value = column.value(row);
  const text = value == null ? (column.absent ?? "–") : (column.format ?? String)(value);
  const classes = [column.format && "number", column.prose && "prose", column.tone?.(row)];
  // On a phone, a case's name may break after a slash.
  const pieces = text.split(/(?<=\/)/).map((piece, i) => [i > 0 && element("wbr"), piece]);
  const content = column.link ? element("a", { href: column.link(row) }, pieces) : pieces;
  return element("td", { class: classes.filter(Boolean).join(" ") }, content);
}

/**
 * A column is {title, value(row)}, and may have: format(number), with the unit of the unformatted
 * number for CSV; tone(row); link(row); prose; absent, the text for no value.
 * `source(row)` gives the command that a click on the row shows. `most` limits the rows on the page.
 */
export function table(title, columns, rows, { note, source, most = Infinity } = {}) {
  const line = (row) => {
    const click = (event) => event.target.closest("a") || showCommand(source(row));
    const keydown = (event) => event.key === "Enter" && click(event);
    const cells = columns.map((column) => cell(column, row));
    return element("tr", source ? { tabindex: 0, click, keydown } : {}, cells);
  };
  const titles = columns.map((c) => element("th", { class: c.format ? "number" : null }, c.title));
  const head = element("thead", {}, element("tr", {}, titles));
  const save = element("button", { click: () => download(title, columns, rows, source) }, "CSV");
  return element(
    "section",
    { "aria-label": title },
    element("div", { class: "table-title" }, heading(title), save),
    note && paragraph(note),
    element(
      "div",
      { class: "scroller" },
      element("table", {}, head, element("tbody", {}, rows.slice(0, most).map(line))),
    ),
    rows.length > most && paragraph(`These are the first ${most}. The CSV has all ${rows.length}.`),
  );
}
