// The kinds of column that the tables of several jobs share.

/** @import { Content } from "#page/base/dom.js" */
/** @import { Row, Value } from "#page/base/format.js" */
import { el } from "#page/base/dom.js";
import { formatInterval, formatNumber, formatValue, isFiniteNumber, isMissing, marked } from "#page/base/format.js";
import { clamp, quantile } from "#page/base/numbers.js";

/**
 * @template [R=Row]
 * @typedef {object} Column
 * @property {string} title A column without a title is a drawing, which copies leave out
 * @property {(row: R) => Content} show
 * @property {(row: R) => Value} [value] The unrounded value, for sorting and for CSV
 * @property {Record<string, (row: R) => Value>} [csv] The columns that stand for this one in CSV, by title
 * @property {string} [hint]
 */

export const KL_HINT = "KL(untouched ‖ altered), in nats a token";
export const CHANGE_HINT = "The change in negative log-likelihood, in nats a token";

/**
 * Returns the column of one field.
 * @param {string} title
 * @param {string} field
 * @param {(value: any) => Content} format
 * @param {string} [hint]
 * @returns {Column}
 */
export function column(title, field, format = formatValue, hint = undefined) {
  return { title, hint, value: (row) => row[field], show: (row) => format(row[field]) };
}

/**
 * Returns the column of a field that is an estimate in the rows that have `is_estimate`.
 * @param {string} title
 * @param {string} field
 * @param {(value: Value) => string} format
 * @param {string} [hint]
 * @returns {Column}
 */
export function effectColumn(title, field, format, hint = undefined) {
  return { ...column(title, field, format, hint), show: (row) => marked(format(row[field]), row.is_estimate) };
}

/**
 * Leaves out the columns in which no row has a value.
 * @template R
 * @param {R[]} rows
 * @param {(Column<R> | false)[]} columns
 */
export function measuredColumns(rows, columns) {
  return columns
    .filter((column) => column !== false)
    .filter(({ value }) => !value || rows.some((row) => !isMissing(value(row))));
}

/**
 * Returns a column of bars from zero to a field.
 * @param {Row[]} rows
 * @param {string} field
 * @returns {Column}
 */
export function barColumn(rows, field) {
  const longest = rows.reduce((most, row) => (isFiniteNumber(row[field]) ? Math.max(most, row[field]) : most), 0);
  const bar = (/** @type {Value} */ value) =>
    isFiniteNumber(value) && longest > 0 && el("span.bar", { style: `width: ${(100 * value) / longest}%` });
  return { title: "", show: (row) => el("span.track", { "aria-hidden": true }, bar(row[field])) };
}

/**
 * @param {string} field
 * @param {string} name Begins the column's titles
 * @param {(end: Value) => string} [format]
 * @returns {Column}
 */
export function intervalColumn(field, name = "95%", format) {
  const [low, high] = ["low", "high"].map((end) => (/** @type {Row} */ row) => row[`${field}_${end}`]);
  const csv = { [`${name} low`]: low, [`${name} high`]: high };
  return { title: `${name} interval`, value: low, csv, show: (row) => formatInterval(row, field, format) };
}

/**
 * Returns a column that draws a signed field and its interval, on one scale for all rows.
 * @param {Row[]} rows
 * @param {string} field
 * @returns {Column | false}
 */
export function whiskerColumn(rows, field) {
  const ends = (/** @type {Row} */ row) => [row[`${field}_low`] ?? row[field], row[`${field}_high`] ?? row[field]];
  const isDrawable = (/** @type {Row} */ row) => [row[field], ...ends(row)].every(isFiniteNumber);
  const reaches = Float64Array.from(rows.filter(isDrawable), (row) => Math.max(...ends(row).map(Math.abs))).sort();
  if (reaches.length < 2) return false;
  // One huge effect would shrink all others to a point, so it runs off the end instead.
  const furthest = reaches[reaches.length - 1];
  const limit = Math.min(furthest, 4 * quantile(reaches, 0.75)) || furthest || 1;
  const place = (/** @type {number} */ value) => 50 + 50 * clamp(value / limit, -1, 1);
  const picture = (/** @type {Row} */ row) => {
    const [low, high] = ends(row).map(place);
    const beyond = row[field] > limit ? ".above" : row[field] < -limit ? ".below" : "";
    return el(
      "span.track.interval",
      { "aria-hidden": true },
      el("span.whisker", { style: `left: ${low}%; width: ${high - low}%` }),
      el(`span.point${beyond}`, { style: `left: ${place(row[field])}%` }),
    );
  };
  const range = `${formatNumber(-limit, 2)} to ${formatNumber(limit, 2)}`;
  const hint = `The scale is from ${range}. The line is 0, and an arrow is beyond the scale`;
  return { title: "", hint, show: (row) => isDrawable(row) && picture(row) };
}
