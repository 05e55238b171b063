// The chosen figure against how often each expert is used, and how well the proxies rank the experts.

/** @import { RenderFunction } from "@observablehq/plot" */
/** @import { Row, Value } from "#page/base/format.js" */
/** @import { HeatMap } from "#page/charts/heat-map.js" */
/** @import { Figure, Reading } from "#page/sweep/figures.js" */
/** @import { Selection } from "#page/sweep/selection.js" */
import { watch } from "#page/base/address.js";
import { note, panel, section } from "#page/base/blocks.js";
import { live } from "#page/base/controls.js";
import { el, svg } from "#page/base/dom.js";
import {
  counted,
  formatCell,
  formatNumber,
  formatShare,
  formatShareTick,
  formatTick,
  isFiniteNumber,
  isMissing,
} from "#page/base/format.js";
import { quantile } from "#page/base/numbers.js";
import { chart } from "#page/charts/chart.js";
import { DOTS, dotSwatch } from "#page/charts/legend.js";
import { logAxis, signedAxis, sizesOf } from "#page/charts/scales.js";
import { CHART_STYLE } from "#page/charts/style.js";
import { addTooltip } from "#page/charts/tooltip.js";
import {
  EFFECTS,
  estimateNotes,
  formatReading,
  isEffect,
  PROXIES,
  read,
  scaleTitle,
  setApart,
} from "#page/sweep/figures.js";
import { column } from "#page/tables/columns.js";
import { tableView } from "#page/tables/view.js";
import * as Plot from "#page/vendor/library.js";

const HEIGHT = 340;

/** More points than this are drawn faintly, except for the few largest. */
const CROWD = 2000;

/** The crowd is drawn as this many translucent paths, so that it is darker where it is denser. */
const CROWD_LAYERS = 8;

/** The pointer reaches a point that is this many pixels away. */
const REACH = 16;

/** @param {Reading} reading */
function frequencyOf({ row }) {
  return row.frequency;
}

/**
 * Returns a mark of faint dots. An element for each dot would make the page slow.
 * @param {Reading[]} points
 * @returns {RenderFunction}
 */
function crowd(points) {
  return (_, { x, y }) => {
    const dot = (/** @type {Reading} */ point) =>
      `M${x?.(frequencyOf(point)).toFixed(1)},${y?.(point.value).toFixed(1)}h0`;
    const layers = Map.groupBy(points.map(dot), (_, index) => index % CROWD_LAYERS);
    const paths = [...layers.values()].map((dots) => svg("path", { d: dots.join("") }));
    const look = { stroke: "var(--accent)", "stroke-opacity": 0.25, "stroke-width": 3, "stroke-linecap": "round" };
    return svg("g", look, paths);
  };
}

/**
 * @param {Reading[]} points
 * @param {Figure} figure
 * @param {number} width
 */
function scatterPlot(points, figure, width) {
  const values = points.map(({ value }) => Number(value));
  const sizes = sizesOf(values);
  const domain = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const signed = () => ({ domain, ...(sizes.length > 0 && signedAxis(sizes, sizes[sizes.length - 1], 4)) });
  const crowdBelow = points.length > CROWD ? quantile(sizes, 0.998) : 0;
  const isInCrowd = (/** @type {Reading} */ { value }) => Math.abs(Number(value)) < crowdBelow;
  const place = { x: frequencyOf, y: "value" };
  const apart = setApart(figure, points).filter(({ readings }) => readings.length > 0);
  const picture = Plot.plot({
    width,
    height: HEIGHT,
    marginLeft: 52,
    marginTop: 28,
    marginBottom: 40,
    style: CHART_STYLE,
    grid: true,
    x: {
      ...logAxis(points.map(frequencyOf), Math.min(8, width / 70)),
      label: "Share of tokens that chose the expert (log scale)",
      tickFormat: formatShareTick,
    },
    y: {
      ...(figure.kind === "signed" ? signed() : logAxis(values, 8)),
      label: scaleTitle(figure, points),
      tickFormat: formatTick,
      inset: 6,
    },
    marks: [
      crowd(points.filter(isInCrowd)),
      Plot.dot(
        points.filter((point) => !isInCrowd(point)),
        { ...place, r: 2.75, fill: "var(--accent)", fillOpacity: 0.6 },
      ),
      apart.map(({ readings, look }) => Plot.dot(readings, { ...place, ...DOTS[look], r: 3, strokeWidth: 1 })),
    ],
  });
  return { picture, legend: apart.map(({ look, meaning }) => dotSwatch(look, meaning)) };
}

/**
 * @param {Selection} selection
 * @param {HeatMap} map
 * @param {(cell: Row) => void} visit
 */
function scatter(selection, map, visit) {
  // Frequency against itself would say nothing.
  const figureShown = () =>
    selection.figure.value.field === "frequency" ? selection.figures[0] : selection.figure.value;
  /** @type {{reading: Reading, x: number, y: number}[]} Each place is a share of the picture's size. */
  let drawn = [];
  const nearest = (/** @type {MouseEvent} */ { clientX, clientY }) => {
    const { left, top, width, height } = area.getBoundingClientRect();
    const distance = (/** @type {{x: number, y: number}} */ { x, y }) =>
      Math.hypot(left + x * width - clientX, top + y * height - clientY);
    const near = drawn.filter((point) => distance(point) < REACH);
    return near.sort((a, b) => distance(a) - distance(b))[0]?.reading;
  };
  const click = (/** @type {MouseEvent} */ event) => {
    const reading = nearest(event);
    if (reading) visit(reading.cell);
  };
  const ring = el("div.ring");
  const area = el("div.scatter", { click }, ring);
  addTooltip(area, (event) => {
    const [reading, figure] = [nearest(event), figureShown()];
    if (!reading) return null;
    const share = `${formatShare(frequencyOf(reading))} of the tokens`;
    return `${formatCell(reading.cell)} has ${figure.name} ${formatReading(reading, figure)}, and ${share}`;
  });
  const moveRing = () => {
    const chosen = drawn.find(({ reading }) => selection.map.placeOf(reading.cell) === map.chosen);
    ring.hidden = !chosen;
    if (chosen) ring.style.cssText = `left: ${100 * chosen.x}%; top: ${100 * chosen.y}%`;
  };
  watch([map.choice], moveRing);

  const draw = (/** @type {number} */ width) => {
    const figure = figureShown();
    const known = selection
      .cellsInView()
      .map((cell) => read(cell, figure))
      .filter(({ value }) => !isMissing(value));
    const points = known.filter(({ value }) => isFiniteNumber(value) && (figure.kind === "signed" || value > 0));
    if (points.length === 0) return `No expert has a ${figure.name} to draw.`;
    const { picture, legend } = scatterPlot(points, figure, width);
    const undrawn = `Not drawn: ${counted(known.length - points.length, "expert")} whose ${figure.name} has no place on this scale.`;
    const onShown = () => {
      const [x, y] = [picture.scale("x"), picture.scale("y")];
      drawn = points.map((reading) => ({
        reading,
        x: x?.apply(frequencyOf(reading)) / width,
        y: y?.apply(reading.value) / HEIGHT,
      }));
      moveRing();
    };
    const title = `${figure.name} against frequency${selection.inLayer}${selection.forPart}`;
    const notes = [...estimateNotes(points), ...(known.length > points.length ? [undrawn] : [])];
    return { title, picture, legend, notes, onShown };
  };
  return chart(selection.inputs, draw, { overlay: area });
}

/** @param {Selection} selection */
function agreement({ map: { summary }, figure }) {
  const { field, name } = isEffect(figure.value) ? figure.value : EFFECTS[0];
  const rows = /** @type {Row[]} */ (summary.agreement ?? []).filter(({ effect }) => effect === field);
  const nameOf = (/** @type {string} */ proxy) => PROXIES.find(({ field }) => field === proxy)?.name ?? proxy;
  const rank = (/** @type {Value} */ value) => (isFiniteNumber(value) ? value.toFixed(2) : formatNumber(value));
  const columns = [
    column("Proxy", "proxy", nameOf),
    column("Overall", "spearman", rank),
    column("Within layers", "spearman_within_layers", rank),
  ];
  const meaning = note(
    `Spearman's rank correlation with the ${name} as first measured, over all items and layers. `,
    "Pruning depends on the ranks within layers.",
  );
  return rows.length > 0 && panel("card.agreement", "Would a proxy have done?", meaning, tableView(rows, columns));
}

/**
 * @param {Selection} selection
 * @param {HeatMap} map
 * @param {(cell: Row) => void} visit
 */
export function frequencySection(selection, map, visit) {
  const aside = live("div", [selection.figure], () => agreement(selection));
  const title = `${selection.isCausal ? "Effect" : "Proxies"} against frequency`;
  return section("frequency", title, el("div.with-aside", {}, scatter(selection, map, visit), aside));
}
