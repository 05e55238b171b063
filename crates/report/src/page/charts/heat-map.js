// A grid on which the pointer, the arrow keys or two drop-down lists choose a cell.

/** @import { Grid } from "#page/charts/grid.js" */
import { Choice, derived, watch } from "#page/base/address.js";
import { DropDown, onKeys } from "#page/base/controls.js";
import { el, fill } from "#page/base/dom.js";
import { clamp } from "#page/base/numbers.js";
import { chart } from "#page/charts/chart.js";
import { drawGrid } from "#page/charts/grid.js";
import { addTooltip } from "#page/charts/tooltip.js";

/** A map with more columns than this needs the page's whole width. */
export const WIDE_MAP = 64;

/**
 * Places an element by shares of its parent, so that it stays in place when a printer scales the picture.
 * @param {HTMLElement} element
 * @param {{x: number, y: number, width: number, height: number}} box
 * @param {{width: number, height: number}} parent
 */
function cover(element, { x, y, width, height }, parent) {
  const [across, down] = [100 / parent.width, 100 / parent.height];
  const place = `left: ${x * across}%; top: ${y * down}%`;
  element.style.cssText = `${place}; width: ${width * across}%; height: ${height * down}%`;
}

export class HeatMap {
  /**
   * @param {string} key The name of the chosen cell in the address
   * @param {Choice<any>[]} inputs The choices that the grid depends on
   * @param {() => Grid & {initial?: number}} makeGrid `initial` is the cell to show until the reader chooses one
   */
  constructor(key, inputs, makeGrid) {
    this.grid = derived(inputs, makeGrid);
    /** @type {Choice<number | null>} */
    this.choice = new Choice(key, {
      initial: /** @type {number | null} */ (null),
      parse: (name) => this.cellNamed(name),
      spell: (cell) => this.nameOf(cell),
      isCursor: true,
    });
    this.cursor = el("div.cursor");
    this.target = this.makeTarget();
    this.readout = el("p.readout", { "aria-live": "polite" });
    this.rowList = new DropDown((row) => this.move({ row }));
    this.columnList = new DropDown((column) => this.move({ column }));
    const controls = el("div.controls", {}, this.rowList.element, this.columnList.element, this.readout);
    this.element = chart(inputs, (room) => this.draw(room), { overlay: this.target, controls });
    this.element.classList.add("heat-map");
    this.element.toggleAttribute("data-linked", this.choice.value !== null);
    watch(inputs, () => this.offerAxes());
    watch([...inputs, this.choice], () => this.showChoice());
  }

  /** The cell that is chosen, or null if the reader has chosen none and the grid suggests none. */
  get chosen() {
    return this.choice.value ?? this.grid().initial ?? null;
  }

  get size() {
    const { rows, columns } = this.grid();
    return { width: columns.names.length, height: rows.names.length };
  }

  /** @param {number} cell */
  placeOf(cell) {
    return { row: Math.floor(cell / this.size.width), column: cell % this.size.width };
  }

  /** @param {number} cell */
  nameOf(cell) {
    const [{ rows, columns }, { row, column }] = [this.grid(), this.placeOf(cell)];
    return `${rows.names[row]}:${columns.names[column]}`;
  }

  /** @param {string} name */
  cellNamed(name) {
    const { rows, columns } = this.grid();
    const row = rows.names.findIndex((own) => name.startsWith(`${own}:`));
    const column = columns.names.findIndex((own) => name === `${rows.names[row]}:${own}`);
    return row < 0 || column < 0 ? undefined : row * this.size.width + column;
  }

  /** @param {{row?: number, column?: number}} to */
  move(to) {
    const [{ row, column }, { width, height }] = [{ ...this.placeOf(this.chosen ?? 0), ...to }, this.size];
    this.choice.set(clamp(row, 0, height - 1) * width + clamp(column, 0, width - 1));
  }

  offerAxes() {
    const { rows, columns } = this.grid();
    this.rowList.offer(rows.title, rows.names);
    this.columnList.offer(columns.title, columns.names);
    this.target.ariaLabel = `Map by ${rows.title} and ${columns.title}. The arrow keys choose a cell`;
  }

  showChoice() {
    const { chosen } = this;
    const { row, column } = chosen === null ? { row: -1, column: -1 } : this.placeOf(chosen);
    [this.rowList.select.selectedIndex, this.columnList.select.selectedIndex] = [row, column];
    this.cursor.hidden = chosen === null;
    cover(this.cursor, { x: column, y: row, width: 1, height: 1 }, this.size);
    fill(this.readout, chosen !== null && this.grid().describe(chosen));
    if (document.activeElement === this.target) this.cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  /** @param {number} room */
  draw(room) {
    const { drawing, box, size } = drawGrid(this.grid(), room);
    return { ...drawing, onShown: () => cover(this.target, box, size) };
  }

  /** Returns the transparent area over the cells, which takes the pointer and the keys. */
  makeTarget() {
    const cellAt = (/** @type {MouseEvent} */ { clientX, clientY }) => {
      const [area, { width, height }] = [target.getBoundingClientRect(), this.size];
      const row = clamp(Math.floor((height * (clientY - area.top)) / area.height), 0, height - 1);
      return row * width + clamp(Math.floor((width * (clientX - area.left)) / area.width), 0, width - 1);
    };
    const step = (/** @type {number} */ down, /** @type {number} */ right) => () => {
      const { row, column } = this.placeOf(this.chosen ?? 0);
      this.move(this.chosen === null ? {} : { row: row + down, column: column + right });
    };
    const keydown = onKeys({
      ArrowUp: step(-1, 0),
      ArrowDown: step(1, 0),
      ArrowLeft: step(0, -1),
      ArrowRight: step(0, 1),
    });
    const click = (/** @type {MouseEvent} */ event) => this.choice.set(cellAt(event));
    const target = el("div.target", { tabindex: 0, role: "application", keydown, click }, this.cursor);
    addTooltip(target, (event) => this.grid().describe(cellAt(event)));
    return target;
  }
}
