// A sweep's figures by part of the corpus and by cell, as `sweep/mod.rs` packs them.

/** @import { Row } from "#page/base/format.js" */
/** @import { StoredPacked } from "#page/data/packed.js" */
import { isMissing } from "#page/base/format.js";
import { distinctAscending, indices, partitionPoint } from "#page/base/numbers.js";
import { Packed } from "#page/data/packed.js";
import { CONTEXT_TOKENS } from "#page/text/tokens.js";

/**
 * All items, or those with one value of a label.
 * @typedef {object} StoredPart
 * @property {string | null} label
 * @property {string | null} value
 * @property {boolean} has_known_items
 * @property {{items: number, tokens: number} | null} size
 */
/** @typedef {StoredPart & {index: number}} Part */
/**
 * @typedef {object} StoredMap
 * @property {StoredPart[]} parts
 * @property {number} omitted_parts
 * @property {StoredPacked} whole
 * @property {StoredPacked | null} by_label
 * @property {StoredPacked | null} contrasts
 * @property {{places: StoredPacked, excerpts: StoredPacked} | null} peaks
 */
/**
 * One expert's rows for one part. A row has the columns of the table `cells`, and its `index` in that table.
 * @typedef {object} Cell
 * @property {number} layer
 * @property {number} expert
 * @property {Row} first
 * @property {Row} [check] The exact figures at sequence scope, if the cell was confirmed or audited
 */

/**
 * Returns the row whose figure counts. kengine has made that choice, by the rule that `prune` follows.
 * @param {Cell} cell
 * @param {string} field
 */
export function counting({ first, check }, field) {
  return check?.[`${field}_counts`] ? check : first;
}

export class SweepMap {
  /**
   * @param {StoredMap} stored
   * @param {Row} summary
   */
  static async open(stored, summary) {
    const { by_label: byLabel, contrasts, peaks } = stored;
    const optional = [byLabel, contrasts, peaks?.places, peaks?.excerpts].map((table) => table && Packed.open(table));
    return new SweepMap(stored, summary, await Packed.open(stored.whole), await Promise.all(optional));
  }

  /**
   * @param {StoredMap} stored
   * @param {Row} summary
   * @param {Packed} whole
   * @param {(Packed | null | undefined)[]} optional
   */
  constructor(stored, summary, whole, [byLabel, contrasts, peaks, excerpts]) {
    this.summary = summary;
    this.tables = { whole, byLabel, contrasts, peaks, excerpts };
    /** @type {Part[]} */
    this.parts = stored.parts.map((part, index) => ({ ...part, index }));
    this.omittedParts = stored.omitted_parts;
    this.layerOf = whole.column("layer");
    this.expertOf = whole.column("expert");
    this.layers = distinctAscending(this.layerOf);
    this.experts = distinctAscending(this.expertOf);
    this.rowOfLayer = new Map(this.layers.map((layer, row) => [layer, row]));
    this.columnOfExpert = new Map(this.experts.map((expert, column) => [expert, column]));

    // The second rows of the checked cells come after the first rows of all cells.
    const placeOfRow = (/** @type {number} */ row) =>
      this.placeOf({ layer: this.layerOf[row], expert: this.expertOf[row] });
    const firsts = new Map(indices(summary.cells).map((row) => [placeOfRow(row), row]));
    const checks = indices(whole.length).slice(summary.cells);
    /** The index of each checked cell's second row, by that of its first. */
    this.checkOf = new Map(checks.map((row) => [Number(firsts.get(placeOfRow(row))), row]));
  }

  /**
   * Returns a cell's index on the grid of layers and experts.
   * @param {Row} cell
   */
  placeOf({ layer, expert }) {
    return Number(this.rowOfLayer.get(layer)) * this.experts.length + Number(this.columnOfExpert.get(expert));
  }

  /**
   * @param {Part} part
   * @param {number} index
   */
  row(part, index) {
    const { whole, byLabel } = this.tables;
    const row =
      part.index > 0 && byLabel ? byLabel.row(index * (this.parts.length - 1) + part.index - 1) : whole.row(index);
    const { scope, method } = index < this.summary.cells ? this.summary : { scope: "sequence", method: "exact" };
    return Object.assign(row, {
      index,
      scope,
      method,
      is_estimate: row.is_estimate === 1,
      unobserved: row.unobserved === 1,
    });
  }

  /**
   * @param {Part} part
   * @param {number} index The index of the cell's first row
   * @returns {Cell}
   */
  cell(part, index) {
    const [first, check] = [this.row(part, index), this.checkOf.get(index)];
    return { layer: first.layer, expert: first.expert, first, check: isMissing(check) ? check : this.row(part, check) };
  }

  /** @param {Part} part */
  cells(part) {
    return indices(this.summary.cells).map((index) => this.cell(part, index));
  }

  /**
   * Returns the tokens with the largest KL in one of a cell's rows, largest first.
   * @param {Part} part
   * @param {Row} row
   */
  peaks(part, row) {
    const { peaks } = this.tables;
    const ofAllParts = peaks ? [...peaks.indicesWith("row", row.index)].map((index) => peaks.row(index)) : [];
    return ofAllParts.filter((peak) => peak.part === part.index);
  }

  /** @param {Row} peak */
  contextOf({ item, position }) {
    const { excerpts } = this.tables;
    if (!excerpts) return undefined;
    const [items, positions, ids] = ["item", "position", "token"].map((name) => excerpts.column(name));
    const find = (/** @type {number} */ wanted) =>
      partitionPoint(excerpts.length, (at) => items[at] < item || (items[at] === item && positions[at] < wanted));
    const start = Math.max(0, position - CONTEXT_TOKENS);
    return { start, tokens: [...ids.subarray(find(start), find(position + 2))] };
  }
}
