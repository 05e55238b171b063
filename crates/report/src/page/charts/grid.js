// Draws a grid of coloured cells, which are numbered row by row.

/** @import { Colouring } from "#page/charts/colours.js" */
import { svg, visible } from "#page/base/dom.js";
import { clamp, indices } from "#page/base/numbers.js";
import { DOTS, dotSwatch, hatching } from "#page/charts/legend.js";
import { spacedTicks } from "#page/charts/scales.js";
import { CHART_STYLE, textWidth } from "#page/charts/style.js";
import * as Plot from "#page/vendor/library.js";

/**
 * @typedef {object} Axis
 * @property {string} title
 * @property {(number | string)[]} names
 * @property {string[]} [labels] Stand on the axis of columns in place of the names, at a slant
 */
/**
 * @typedef {object} Grid
 * @property {string} title
 * @property {Axis} rows
 * @property {Axis} columns
 * @property {() => Colouring} colouring
 * @property {(cell: number) => string} describe
 * @property {{cells: number[], look: keyof typeof DOTS, meaning: string}[]} [dots] Set some cells apart
 * @property {number} [outlinedRow]
 * @property {string[]} [notes]
 */

const NARROWEST_CELL = 2.5;
const WIDEST_CELL = 56;
const USUAL_HEIGHT = 400;
const SLANT_DEGREES = 45;

/** Beyond this many cells, an element for each would make the page slow. */
const MANY_CELLS = 4096;

/**
 * Draws all the cells of each colour as one path.
 * @param {(string | null)[]} colours
 * @param {number} across
 * @param {{x: number, y: number, width: number, height: number}} box
 */
function mergedCells(colours, across, { x, y, width, height }) {
  const square = (/** @type {number} */ cell) => `M${cell % across},${Math.floor(cell / across)}h1v1h-1z`;
  const byColour = Map.groupBy(colours.keys(), (cell) => colours[cell]);
  const paths = [...byColour].map(([fill, cells]) => fill && svg("path", { fill, d: cells.map(square).join("") }));
  const transform = `translate(${x},${y}) scale(${width / across},${(height * across) / colours.length})`;
  return svg("g", { "aria-label": "cell", "shape-rendering": "crispEdges", transform }, paths);
}

/** @param {Grid} grid */
function marginsOf({ rows, columns }) {
  const widest = (/** @type {unknown[]} */ texts) => Math.max(0, ...texts.map((text) => textWidth(visible(`${text}`))));
  const slanted = Math.sin((SLANT_DEGREES * Math.PI) / 180) * widest(columns.labels ?? []);
  const marginLeft = Math.max(44, slanted, typeof rows.names[0] === "string" ? 10 + widest(rows.names) : 0);
  return { marginLeft, marginRight: 4, marginTop: 4, marginBottom: 36 + slanted };
}

/**
 * Returns the drawing, and the box that the cells take in its picture.
 * @param {Grid} grid
 * @param {number} room
 */
export function drawGrid(grid, room) {
  const { title, notes, rows, columns, outlinedRow } = grid;
  const [across, down, margins] = [columns.names.length, rows.names.length, marginsOf(grid)];
  const cellWidth = clamp((room - margins.marginLeft - margins.marginRight) / across, NARROWEST_CELL, WIDEST_CELL);
  const cellHeight = clamp(Math.floor(USUAL_HEIGHT / down), 7, 28);
  const box = { x: margins.marginLeft, y: margins.marginTop, width: cellWidth * across, height: cellHeight * down };
  const size = { width: box.x + box.width + margins.marginRight, height: box.y + box.height + margins.marginBottom };

  const axis = (/** @type {Axis} */ { title, names, labels }, /** @type {number} */ step, labelRoom = 13) => ({
    label: title,
    type: /** @type {const} */ ("band"),
    domain: indices(names.length),
    ticks: spacedTicks(names.length, step, labelRoom),
    tickFormat: (/** @type {number} */ index) => visible(String((labels ?? names)[index])),
    tickRotate: labels ? -SLANT_DEGREES : 0,
    tickSize: 0,
    tickPadding: 6,
    padding: 0,
    round: false,
  });
  const place = {
    x: (/** @type {number} */ cell) => cell % across,
    y: (/** @type {number} */ cell) => Math.floor(cell / across),
  };
  const { colours, legend } = grid.colouring();
  const dots = (grid.dots ?? []).filter(({ cells }) => cells.length > 0);
  const radius = clamp(Math.min(cellWidth, cellHeight) / 4, 1.5, 3);
  const outline = (/** @type {number} */ row) =>
    svg("rect", { ...box, y: box.y + row * cellHeight, height: cellHeight, fill: "none", stroke: "var(--ink)" });
  const gaps = cellWidth >= 10 && { stroke: "var(--surface)", strokeWidth: 1 };
  const separateCells = () =>
    Plot.cell(indices(colours.length), { ...place, ...gaps, fill: colours, shapeRendering: "crispEdges" });
  const picture = Plot.plot({
    ...margins,
    ...size,
    style: CHART_STYLE,
    x: axis(columns, cellWidth, across > 100 && !columns.labels ? 30 : 18),
    y: { ...axis(rows, cellHeight), label: typeof rows.names[0] === "string" ? null : rows.title },
    color: { type: "identity" },
    marks: [
      colours.includes(null) ? () => hatching(box) : null,
      colours.length > MANY_CELLS ? () => mergedCells(colours, across, box) : separateCells(),
      dots.map(({ cells, look }) => Plot.dot(cells, { ...place, ...DOTS[look], r: radius, strokeWidth: 1 })),
      outlinedRow === undefined ? null : () => outline(outlinedRow),
    ],
  });
  const dotEntries = dots.map(({ look, meaning }) => dotSwatch(look, meaning));
  return { drawing: { title, notes, picture, legend: [...legend, ...dotEntries] }, box, size };
}
