// The run folder's tables as they are stored, which every report ends with.

/** @import { Value } from "#page/base/format.js" */
/** @import { Report } from "#page/data/report.js" */
/** @import { Table } from "#page/data/table.js" */
/** @import { Column } from "#page/tables/columns.js" */
import { note, section } from "#page/base/blocks.js";
import { el, fill } from "#page/base/dom.js";
import { counted, formatName, formatValue, isMissing, NOT_MEASURED } from "#page/base/format.js";
import { indices } from "#page/base/numbers.js";
import { cutNotice, tableView } from "#page/tables/view.js";

/** @param {Value} value */
function valueView(value) {
  if (isMissing(value)) return el("span.muted", { title: "not measured" }, NOT_MEASURED);
  const [text, exact] = [formatValue(value), formatName(value)];
  return text === exact ? text : el("span", { title: exact }, text);
}

/**
 * Returns a table that is drawn when it is first opened.
 * @param {Table} table
 * @param {boolean} isOpen
 */
function storedTable(table, isOpen) {
  /** @type {Column<number>[]} */
  const columns = table.values.map((values, index) => ({
    title: table.columns[index] || "(no name)",
    value: (row) => values[row],
    show: (row) => valueView(values[row]),
  }));
  const name = table.probe === null ? table.name : `${table.probe}/${table.name}`;
  const body = el("div");
  const draw = () => {
    if (body.hasChildNodes()) return;
    fill(body, cutNotice(table), tableView(indices(table.length), columns, { mayScroll: true }));
  };
  const title = el("summary", {}, el("code", {}, name), el("span.muted", {}, counted(table.total, "row")));
  if (isOpen) draw();
  return el("details.stored", { open: isOpen ? "" : null, toggle: draw }, title, body);
}

/** @param {Report} report */
export function storedSections({ data, tables }) {
  // A recording's dumps are for compare to read.
  const isOpen = (/** @type {Table} */ table) => !(data.job === "record" && table.probe === "stage-dump");
  const probes = tables.filter(({ probe }) => probe !== null).map((table) => storedTable(table, isOpen(table)));
  const own = tables.filter(({ probe }) => probe === null).map((table) => storedTable(table, false));
  const help = note(
    `A column's name sorts by it. ${NOT_MEASURED} is not measured. Pointing at a rounded number shows it whole.`,
  );
  return [
    probes.length > 0 && section("probes", "Probes' tables", help, probes),
    own.length > 0 && section("tables", "All tables", probes.length === 0 && help, own),
  ];
}
