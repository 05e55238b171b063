// The run's tables, and the sortable, paged view of any rows.

const TABLE_PAGE = 20;
const BIG_INTEGER = /^-?\d{16,}$/;
const ALPHABET = new Intl.Collator("en", { numeric: true });

/** @typedef {Record<string, any>} Row */

/** A table of the run folder, or its first rows. */
class Table {
  /** @param {{name: string, probe: string | null, rows: number, columns: string[], values: Value[][]}} stored */
  constructor({ name, probe, rows, columns, values }) {
    Object.assign(this, { name, probe, columns, values });
    this.total = rows;
    this.length = values.reduce((least, column) => Math.min(least, column.length), rows);
    this.isCut = this.length < rows;
  }

  /**
   * @param {string} name
   * @returns {Value[]}
   */
  column(name) {
    return this.values[this.columns.indexOf(name)] ?? [];
  }

  /** Only for the job's own tables, whose column names are known. @returns {Row[]} */
  rows(chosen = indices(this.length)) {
    return chosen.map((index) => {
      const row = {};
      this.columns.forEach((name, column) => (row[name] = this.values[column][index]));
      return row;
    });
  }

  /** @returns {Content} */
  cutNotice() {
    const sizes = `${formatCount(this.length)} of ${counted(this.total, "row")}`;
    return (
      this.isCut && caution(`Only the first ${sizes} are here, and sorting covers only those. The run folder has all.`)
    );
  }
}

/**
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: any) => Value} [value] What it is sorted by. Without it, it cannot be sorted
 * @property {(row: any) => Content} show
 * @property {string} [hint]
 */

/**
 * The column of one field.
 * @param {string} title
 * @param {string} field
 * @param {(value: any) => Content} format
 * @returns {Column}
 */
function column(title, field, format = formatValue, hint = undefined) {
  return { title, hint, value: (row) => row[field], show: (row) => format(row[field]) };
}

/**
 * Leaves out the columns in which no row has a value.
 * @param {Row[]} rows
 * @param {(Column | false)[]} columns
 */
function measuredColumns(rows, columns) {
  return columns.filter((column) => column && (!column.value || rows.some((row) => !isMissing(column.value(row)))));
}

/** @param {Value} value */
function isNumeric(value) {
  return typeof value === "number" || (typeof value === "string" && (NON_FINITE.has(value) || BIG_INTEGER.test(value)));
}

/** Missing values go last in either direction, and NaN counts as the largest. @param {1 | -1} direction */
function sortedRows(rows, valueOf, direction) {
  const known = rows.filter((row) => !isMissing(valueOf(row)));
  const byNumber = known.every((row) => isNumeric(valueOf(row)));
  const keyOf = (value) => {
    if (!byNumber) return formatName(value);
    if (typeof value === "number") return value;
    return BIG_INTEGER.test(value) ? BigInt(value) : value === "-Infinity" ? -Infinity : Infinity;
  };
  const compare = byNumber ? (a, b) => Number(a > b) - Number(a < b) : ALPHABET.compare;
  const keyed = known.map((row) => ({ row, key: keyOf(valueOf(row)) }));
  keyed.sort((a, b) => direction * compare(a.key, b.key));
  return keyed.map(({ row }) => row).concat(rows.filter((row) => isMissing(valueOf(row))));
}

/**
 * @param {any[]} rows
 * @param {Column[]} columns
 */
function tableView(rows, columns, pageSize = TABLE_PAGE) {
  if (rows.length === 0) return note("There are no rows.");
  let order = rows;
  const holdsNumbers = ({ value }) => value && rows.every((row) => isMissing(value(row)) || isNumeric(value(row)));
  const kinds = columns.map((column) => (holdsNumbers(column) ? ".number" : ""));
  const body = el("tbody");
  const rowView = (row) =>
    el(
      "tr",
      {},
      columns.map(({ show }, index) => el(`td${kinds[index]}`, {}, show(row))),
    );
  const pages = pager(rows.length, pageSize, "Rows", (start, end) => fill(body, order.slice(start, end).map(rowView)));

  function sortBy(index) {
    const ascends = heads[index].getAttribute("aria-sort") !== "ascending";
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[index].setAttribute("aria-sort", ascends ? "ascending" : "descending");
    order = sortedRows(rows, columns[index].value, ascends ? 1 : -1);
    pages.turnTo(0);
  }

  const heads = columns.map(({ title, hint, value }, index) => {
    const label = value && rows.length > 1 ? button(title, () => sortBy(index)) : title;
    return el(`th${kinds[index]}`, { scope: "col", title: hint }, label);
  });
  pages.turnTo(0);
  const table = el("table", {}, el("thead", {}, el("tr", {}, heads)), body);
  return el("div.table", {}, el("div.scroll", {}, table), pages.element);
}

/**
 * A table as it is stored, which is drawn when it is first opened.
 * @param {Table} table
 * @param {boolean} isOpen
 */
function storedTable(table, isOpen) {
  const valueView = (value) => {
    if (isMissing(value)) return el("span.muted", { title: "not measured" }, NOT_MEASURED);
    const [text, exact] = [formatValue(value), formatName(value)];
    return text === exact ? text : el("span", { title: exact }, text);
  };
  const columns = table.values.map((values, index) => ({
    title: table.columns[index],
    value: (row) => values[row],
    show: (row) => valueView(values[row]),
  }));
  const name = table.probe === null ? table.name : `${table.probe}/${table.name}`;
  const body = el("div");
  const draw = () => body.hasChildNodes() || fill(body, table.cutNotice(), tableView(indices(table.length), columns));
  const title = el("summary", {}, el("code", {}, name), el("span.muted", {}, counted(table.total, "row")));
  if (isOpen) draw();
  return el("details.stored", { open: isOpen ? "" : null, toggle: draw }, title, body);
}

/**
 * Bars from zero to a share, for a column.
 * @param {Row[]} rows
 * @param {string} field
 * @returns {Column}
 */
function barColumn(rows, field) {
  const longest = rows.reduce((most, row) => (Number.isFinite(row[field]) ? Math.max(most, row[field]) : most), 0);
  const bar = (value) => el("span.bar", { style: `width: ${(100 * value) / longest}%` });
  const show = (row) =>
    el("span.track", { "aria-hidden": true }, Number.isFinite(row[field]) && longest > 0 && bar(row[field]));
  return { title: "", show };
}

/**
 * The change in NLL and its interval, in figures and drawn on one scale.
 * @param {Row[]} rows
 * @returns {Column[]}
 */
function intervalColumns(rows) {
  const ends = (row) => [row.delta_nll_low ?? row.delta_nll, row.delta_nll_high ?? row.delta_nll];
  const drawable = (row) => [row.delta_nll, ...ends(row)].every(Number.isFinite);
  const reaches = Float64Array.from(rows.filter(drawable), (row) => Math.max(...ends(row).map(Math.abs))).sort();
  // One huge effect would shrink all others to a point, so it runs off the end instead.
  const limit = Math.min(reaches.at(-1), 4 * quantile(reaches, 0.75)) || reaches.at(-1) || 1;
  const place = (value) => 50 + 50 * clamp(value / limit, -1, 1);
  const picture = (row) => {
    const [low, high] = ends(row).map(place);
    const beyond = row.delta_nll > limit ? ".above" : row.delta_nll < -limit ? ".below" : "";
    return el(
      "span.track.interval",
      { "aria-hidden": true },
      el("span.whisker", { style: `left: ${low}%; width: ${high - low}%` }),
      el(`span.point${beyond}`, { style: `left: ${place(row.delta_nll)}%` }),
    );
  };
  const hint =
    `ΔNLL from ${formatNumber(-limit, 2)} to ${formatNumber(limit, 2)}. ` +
    "The line is 0, and an arrow is beyond the scale";
  return [
    column("ΔNLL", "delta_nll", formatChange, "The change in negative log-likelihood, in nats a token"),
    { title: "95% interval", value: (row) => row.delta_nll_low, show: formatInterval },
    reaches.length > 0 && rows.length > 1 && { title: "", hint, show: (row) => drawable(row) && picture(row) },
  ];
}
