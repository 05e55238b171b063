// Draws one figure over the layers.

/** @import { ScaleOptions } from "@observablehq/plot" */
/** @import { Row } from "#page/base/format.js" */
import { formatTick, isFiniteNumber } from "#page/base/format.js";
import { chart } from "#page/charts/chart.js";
import { spacedTicks } from "#page/charts/scales.js";
import { CHART_STYLE } from "#page/charts/style.js";
import * as Plot from "#page/vendor/library.js";

/**
 * The line breaks where the figure was not measured.
 * @param {Row[]} rows
 * @param {string} field
 * @param {{title: string, format: (value: number) => string, axis: ScaleOptions}} options
 */
export function layerChart(rows, field, { title, format, axis }) {
  const points = rows.map((row) => ({ layer: row.layer, y: isFiniteNumber(row[field]) ? row[field] : NaN }));
  const describe = (/** @type {Row} */ { layer, y }) => `Layer ${layer}: ${format(y)}`;
  const picture = (/** @type {number} */ width) =>
    Plot.plot({
      width,
      height: 230,
      marginLeft: 52,
      marginTop: 28,
      marginBottom: 36,
      style: CHART_STYLE,
      x: {
        type: "point",
        label: "Layer",
        ticks: spacedTicks(rows.length, width / rows.length, 26).map((at) => rows[at].layer),
      },
      y: { grid: true, nice: true, ticks: 5, tickFormat: formatTick, ...axis },
      marks: [
        Plot.line(points, { x: "layer", y: "y", stroke: "var(--accent)" }),
        Plot.dot(points, { x: "layer", y: "y", r: 3, fill: "var(--accent)", title: describe }),
      ],
    });
  return chart([], (width) => ({ title, picture: picture(width) }));
}
