// Puts a sweep's page together, under the controls that all of it follows.

/** @import { Row } from "#page/base/format.js" */
/** @import { Report } from "#page/data/report.js" */
import { caution, section } from "#page/base/blocks.js";
import { chooser, live } from "#page/base/controls.js";
import { el } from "#page/base/dom.js";
import { formatCount } from "#page/base/format.js";
import { WIDE_MAP } from "#page/charts/heat-map.js";
import { caption, causalMap } from "#page/sweep/causal-map.js";
import { contrastsSection } from "#page/sweep/contrasts.js";
import { figuresOf, peaksOf } from "#page/sweep/detail.js";
import { frequencySection } from "#page/sweep/frequency.js";
import { SweepMap } from "#page/sweep/map.js";
import { rankingsSection } from "#page/sweep/rankings.js";
import { partName, Selection } from "#page/sweep/selection.js";
import { setsSection } from "#page/sweep/sets.js";

/** @param {SweepMap} map */
function omissionNotice({ parts, omittedParts }) {
  const [shown, all] = [parts.length - 1, parts.length - 1 + omittedParts].map(formatCount);
  const message = `The page has room for only the first ${shown} of the ${all} values of the labels.`;
  return omittedParts > 0 && caution(message, " The run folder has all, in the table cells_by_label.");
}

/** @param {Report} report */
export async function sweepSections(report) {
  if (report.summary.together) return setsSection(report);
  if (!report.data.map) return null;
  const map = await SweepMap.open(report.data.map, report.summary);
  const selection = new Selection(map);
  const heatMap = causalMap(selection);

  const inputs = [...selection.inputs, heatMap.choice];
  const chosenCell = () => selection.cellsByPlace().get(Number(heatMap.chosen));
  const detail = live("div.panel.card.cell-detail", inputs, () => figuresOf(chosenCell(), selection));
  const peaks = live("div.panel.peaks", inputs, () => {
    const cell = chosenCell();
    return selection.isCausal && cell && peaksOf(cell, selection, report);
  });
  detail.tabIndex = -1;
  const visit = (/** @type {Row} */ cell) => {
    heatMap.choice.set(map.placeOf(cell));
    detail.focus({ preventScroll: true });
    // The panel has its new height only once the choice has been drawn.
    queueMicrotask(() => detail.scrollIntoView({ block: "nearest" }));
  };

  const layerName = (/** @type {number | null} */ layer) => (layer === null ? "all layers" : `layer ${layer}`);
  const controls = el(
    "div.controls.sticky",
    {},
    chooser("Figure", selection.figure, selection.figures, ({ name }) => name),
    chooser("Items", selection.part, map.parts, partName),
    chooser("Layers", selection.layer, selection.layers, layerName, () => heatMap.choice.set(null)),
  );
  const mapSection = section(
    "map",
    selection.isCausal ? "Causal map" : "Map of proxies",
    omissionNotice(map),
    live("div.caption", selection.inputs, () => caption(selection)),
    el(map.experts.length > WIDE_MAP ? "div.stacked" : "div.with-aside", {}, heatMap.element, detail),
    peaks,
  );
  const others = [rankingsSection(selection, visit), contrastsSection(selection, visit)];
  return el("div.under-controls", {}, controls, mapSection, others, frequencySection(selection, heatMap, visit));
}
