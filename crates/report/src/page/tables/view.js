// Shows any rows as a table that sorts, turns pages and can be copied.

/** @import { Table } from "#page/data/table.js" */
/** @import { Column } from "#page/tables/columns.js" */
/** @import { Format } from "#page/tables/copy.js" */
import { caution, note } from "#page/base/blocks.js";
import { button, pager } from "#page/base/controls.js";
import { el, fill } from "#page/base/dom.js";
import { download } from "#page/base/download.js";
import { fitted } from "#page/base/fitting.js";
import { counted, formatCount, isMissing } from "#page/base/format.js";
import { COPY_FORMATS } from "#page/tables/copy.js";
import { isNumeric, sortedRows } from "#page/tables/sorting.js";

/** Even a table that may scroll sideways does so only if it has this many pixels. Phones and paper have fewer. */
const ROOM_TO_SCROLL = 760;

/**
 * @template R
 * @param {R[]} rows
 * @param {Column<R>[]} given
 * @param {{pageSize?: number, mayScroll?: boolean}} options
 */
export function tableView(rows, given, { pageSize = 20, mayScroll = false } = {}) {
  if (rows.length === 0) return note("There are no rows.");
  const columns = given.map((column) => ({ ...column, isNumeric: holdsNumbers(rows, column) }));
  const kinds = columns.map((column) => (column.isNumeric ? ".number" : ""));
  let order = rows;

  const heads = columns.map(({ title, hint, value }, index) => {
    const label = value && rows.length > 1 ? button(title, () => sortBy(index, value)) : title;
    return el(`th${kinds[index]}`, { scope: "col", title: hint }, label);
  });
  const body = el("tbody");
  const scroller = el("div.scroll", {}, el("table", {}, el("thead", {}, el("tr", {}, heads)), body));
  const box = fitted("table", () => {
    // An edge that cuts through 4.464e-4 leaves a plausible 4.464, so a row that is too wide folds into several lines.
    box.classList.remove("folded", "scrolls");
    if (scroller.scrollWidth <= scroller.clientWidth) return;
    box.classList.add(mayScroll && box.clientWidth >= ROOM_TO_SCROLL ? "scrolls" : "folded");
  });
  const rowView = (/** @type {R} */ row) => {
    const cells = columns.map(({ title, show }, index) => el(`td${kinds[index]}`, { "data-title": title }, show(row)));
    return el("tr", {}, cells);
  };
  const pages = pager(rows.length, pageSize, "Rows", (start, end) => {
    fill(body, order.slice(start, end).map(rowView));
    box.refit();
  });

  /**
   * @param {number} index
   * @param {NonNullable<Column<R>["value"]>} value
   */
  function sortBy(index, value) {
    const ascends = heads[index].ariaSort !== "ascending";
    for (const head of heads) head.ariaSort = null;
    heads[index].ariaSort = ascends ? "ascending" : "descending";
    order = sortedRows(rows, value, ascends ? 1 : -1);
    pages.turnTo(0);
  }

  pages.turnTo(0);
  const titled = columns.filter(({ title }) => title !== "");
  const copy = copyButtons(rows.length, ({ write }) => write(order, titled));
  const sign = el("p.note.scroll-sign", {}, "The table has more columns than fit. Scroll sideways for the others.");
  return fill(box, sign, scroller, el("div.table-foot", {}, pages.element, copy));
}

/**
 * @template R
 * @param {R[]} rows
 * @param {Column<R>} column
 */
function holdsNumbers(rows, { value }) {
  return value !== undefined && rows.every((row) => isMissing(value(row)) || isNumeric(value(row)));
}

/**
 * @param {number} rowCount
 * @param {(format: Format) => string} textIn
 */
function copyButtons(rowCount, textIn) {
  const status = el("span", { role: "status" });
  const copy = async (/** @type {Format} */ format) => {
    const text = textIn(format);
    try {
      await navigator.clipboard.writeText(text);
      fill(status, `Copied ${counted(rowCount, "row")} as ${format.name}.`);
    } catch {
      // The clipboard is closed to a notebook's frame, and to a page that is served without HTTPS.
      download(new Blob([text]), "table", format.extension);
      fill(status, `The clipboard is not available, so the ${format.name} was saved as a file.`);
    }
  };
  const buttons = COPY_FORMATS.map((format) => button(format.name, () => copy(format), "link"));
  return el("div.export", {}, "Copy as", buttons, status);
}

/**
 * Says if the page has only the first rows of a table.
 * @param {Table} table
 */
export function cutNotice({ isCut, length, total }) {
  const sizes = `${formatCount(length)} of ${counted(total, "row")}`;
  return isCut && caution(`Only the first ${sizes} are here, to sort and to copy. The run folder has all.`);
}
