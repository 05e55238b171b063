// Sorts rows by any kind of value.

/** @import { Value } from "#page/base/format.js" */
import { formatName, isMissing } from "#page/base/format.js";

const NON_FINITE = new Set(["NaN", "Infinity", "-Infinity"]);
const BIG_INTEGER = /^-?\d{16,}$/;
const ALPHABET = new Intl.Collator("en", { numeric: true });

/** @param {Value} value */
export function isNumeric(value) {
  return typeof value === "number" || (typeof value === "string" && (NON_FINITE.has(value) || BIG_INTEGER.test(value)));
}

/** @param {Value} value */
function numericKey(value) {
  if (typeof value === "string" && BIG_INTEGER.test(value)) return BigInt(value);
  return Number.isNaN(Number(value)) ? Infinity : Number(value);
}

/**
 * Missing values go last in either direction, NaN counts as the largest, and rows that tie keep their order.
 * @template R
 * @param {R[]} rows
 * @param {(row: R) => Value} figureOf
 * @param {1 | -1} direction
 */
export function sortedRows(rows, figureOf, direction) {
  const values = rows.map(figureOf);
  const order = [...values.keys()].filter((index) => !isMissing(values[index]));
  if (order.every((index) => isNumeric(values[index]))) {
    const keys = values.map(numericKey);
    order.sort((a, b) => direction * (Number(keys[a] > keys[b]) - Number(keys[a] < keys[b])));
  } else {
    const keys = values.map(formatName);
    order.sort((a, b) => direction * ALPHABET.compare(keys[a], keys[b]));
  }
  return order.map((index) => rows[index]).concat(rows.filter((_, index) => isMissing(values[index])));
}
