// The figures that a map can show, and how each says what it rests on.

/** @import { Row, Value } from "#page/base/format.js" */
/** @import { ScaleKind } from "#page/charts/colours.js" */
/** @import { Cell } from "#page/sweep/map.js" */
/** @import { Column } from "#page/tables/columns.js" */
import { counted, formatChange, formatCount, formatNumber, formatShare, isMissing, marked } from "#page/base/format.js";
import { counting } from "#page/sweep/map.js";

/**
 * @typedef {object} Figure
 * @property {string} field
 * @property {string} name
 * @property {string} meaning
 * @property {string} [unit] Only an effect has one
 * @property {ScaleKind} kind
 * @property {(value: Value) => string} format
 */

/** @type {Figure[]} */
export const EFFECTS = [
  {
    field: "kl",
    name: "KL",
    meaning: "how far the predictions move",
    unit: "nats a token",
    kind: "log",
    format: formatNumber,
  },
  {
    field: "delta_nll",
    name: "ΔNLL",
    meaning: "how much worse the predictions get",
    unit: "nats a token",
    kind: "signed",
    format: formatChange,
  },
];

/** @type {Figure[]} */
export const PROXIES = [
  { field: "reap", name: "REAP", meaning: "the mean of gate times output norm", format: formatNumber },
  { field: "frequency", name: "Frequency", meaning: "the share of tokens that chose the expert", format: formatShare },
  { field: "mean_gate", name: "Mean gate", meaning: "the mean routing weight", format: formatNumber },
  { field: "mean_norm", name: "Mean norm", meaning: "the mean norm of the expert's output", format: formatNumber },
].map((proxy) => ({ ...proxy, kind: "log" }));

/** @param {Figure} figure */
export function isEffect(figure) {
  return EFFECTS.includes(figure);
}

/**
 * A cell's best figure, with the row that it comes from.
 * @typedef {{cell: Cell, row: Row, value: number | null, isEstimate: boolean}} Reading
 */

/**
 * The map, the caption, the panel, the rankings and the scatter all read a cell through here.
 * @param {Cell} cell
 * @param {Figure} figure
 * @returns {Reading}
 */
export function read(cell, figure) {
  const row = counting(cell, figure.field);
  // A frequency of 0 is measured, but the corpus still says nothing about the expert.
  const value = row.routed === 0 ? null : row[figure.field];
  return { cell, row, value, isEstimate: isEffect(figure) && row.is_estimate && !isMissing(value) };
}

/**
 * Says how a row came by its effects, and on how many tokens an estimate rests.
 * @param {Row} row
 */
export function basisOf({ is_estimate: isEstimate, method, scope, changed, rerun }) {
  if (!isEstimate) return `exact, ${scope} scope`;
  const tokens = counted(changed, "token");
  return method === "gradient" ? `gradients at ${tokens}` : `${formatCount(rerun)} of ${tokens}`;
}

/**
 * @param {(row: Row) => string} describe
 * @returns {Column}
 */
export function basisColumn(describe = basisOf) {
  const hint = "≈ marks an estimate, from gradients or from a sample of the tokens that the ablation changes";
  return { title: "Based on", hint, show: describe, csv: { Estimate: (row) => row.is_estimate, "Based on": describe } };
}

/**
 * Words a reading, with its basis if it is an effect.
 * @param {Reading} reading
 * @param {Figure} figure
 */
export function formatReading({ row, value, isEstimate }, figure) {
  const text = marked(figure.format(value), isEstimate);
  return isEffect(figure) ? `${text} (${isEstimate ? "estimated from " : ""}${basisOf(row)})` : text;
}

/**
 * Returns the title of a scale on which the readings are drawn.
 * @param {Figure} figure
 * @param {Reading[]} readings
 */
export function scaleTitle({ name, unit, kind }, readings) {
  const estimated = readings.some(({ isEstimate }) => isEstimate) ? "Estimated " : "";
  return `${estimated}${name}${unit ? `, ${unit}` : ""} (${kind === "log" ? "log scale" : "log away from 0"})`;
}

/**
 * Returns the exact readings that a chart must set apart, because its other readings are estimates or of another scope.
 * @param {Figure} figure
 * @param {Reading[]} readings
 * @returns {{readings: Reading[], look: "amber" | "white", meaning: string}[]}
 */
export function setApart(figure, readings) {
  if (!isEffect(figure)) return [];
  const exact = readings.filter(({ value, isEstimate }) => !isMissing(value) && !isEstimate);
  const checked = exact.filter(({ cell, row }) => row === cell.check);
  const unsampled = readings.some(({ isEstimate }) => isEstimate)
    ? exact.filter(({ cell, row }) => row === cell.first)
    : [];
  return [
    { readings: checked, look: "amber", meaning: "exact, at sequence scope" },
    { readings: unsampled, look: "white", meaning: "exact, at token scope" },
  ];
}

/**
 * Says what the estimates among the readings rest on, if there are any.
 * @param {Reading[]} readings
 */
export function estimateNotes(readings) {
  const rows = readings.filter(({ isEstimate }) => isEstimate).map(({ row }) => row);
  if (rows.length === 0) return [];
  const isSampled = rows[0].method !== "gradient";
  const counts = Float64Array.from(rows, (row) => (isSampled ? row.rerun : row.changed)).sort();
  const [least, most] = [counts[0], counts[counts.length - 1]];
  const tokens = `${least < most ? `${formatCount(least)} to ` : ""}${counted(most, "token")}`;
  const how = isSampled
    ? `a sample of ${tokens}. A small sample usually misses the worst token and falls short`
    : `gradients at ${tokens}. An interval is over items, and leaves out the error of the estimate itself`;
  return [`An effect that is not marked as exact is estimated from ${how}.`];
}
