// What the reader has chosen on a sweep's page. Every part of the page is drawn from this one selection.

/** @import { Row } from "#page/base/format.js" */
/** @import { SweepMap } from "#page/sweep/map.js" */
import { derived, oneOf } from "#page/base/address.js";
import { formatGroup, isMissing } from "#page/base/format.js";
import { EFFECTS, PROXIES, read } from "#page/sweep/figures.js";
import { sortedRows } from "#page/tables/sorting.js";

/** @param {Row} part */
export function partName(part) {
  return isMissing(part.label) ? "all items" : formatGroup(part);
}

/**
 * Returns the choice among the parts of a corpus, whose first is the whole.
 * @template {Row} P
 * @param {P[]} parts
 */
export function partChoice(parts) {
  return oneOf("items", parts, ({ label, value }) => (isMissing(value) ? (label ?? "") : `${label}:${value}`));
}

export class Selection {
  /** @param {SweepMap} map */
  constructor(map) {
    this.map = map;
    this.isCausal = !isMissing(map.summary.scope);
    this.figures = this.isCausal ? [...EFFECTS, ...PROXIES] : PROXIES;
    /** @type {(number | null)[]} */
    this.layers = [null, ...map.layers];

    this.figure = oneOf("figure", this.figures, ({ field }) => field);
    this.part = partChoice(map.parts);
    this.layer = oneOf("layer", this.layers);
    this.inputs = [this.figure, this.part, this.layer];

    this.cells = derived([this.part], () => map.cells(this.part.value));
    this.cellsByPlace = derived([this.part], () => new Map(this.cells().map((cell) => [map.placeOf(cell), cell])));
    /** The cells of the chosen layers. */
    this.cellsInView = derived([this.part, this.layer], () => this.cells().filter(({ layer }) => this.has(layer)));
    this.readings = derived(this.inputs, () => this.cellsInView().map((cell) => read(cell, this.figure.value)));
    /** The readings that have a figure, largest first. */
    this.strongest = derived(this.inputs, () => {
      const known = this.readings().filter(({ value }) => !isMissing(value));
      return sortedRows(known, ({ value }) => value, -1);
    });
    /** The readings that have a finite figure, smallest first. */
    this.safest = derived(this.inputs, () => {
      const finite = this.readings().filter(({ value }) => Number.isFinite(value));
      return sortedRows(finite, ({ value }) => value, 1);
    });
  }

  /** @param {number} layer */
  has(layer) {
    return this.layer.value === null || this.layer.value === layer;
  }

  /** Ends a title with the chosen items, unless they are all. */
  get forPart() {
    return this.part.value.index === 0 ? "" : `, for ${partName(this.part.value)}`;
  }

  get inLayer() {
    return this.layer.value === null ? "" : ` in layer ${this.layer.value}`;
  }
}
