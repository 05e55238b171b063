// What a pruning cost, and which experts it removed.

/** @import { Row } from "#page/base/format.js" */
/** @import { Report } from "#page/data/report.js" */
import { caution, note, section } from "#page/base/blocks.js";
import { el } from "#page/base/dom.js";
import { counted, formatCount } from "#page/base/format.js";
import { indices } from "#page/base/numbers.js";
import { HeatMap, WIDE_MAP } from "#page/charts/heat-map.js";
import { swatch } from "#page/charts/legend.js";
import { scoreTiles } from "#page/score/figures.js";
import { column } from "#page/tables/columns.js";
import { tableView } from "#page/tables/view.js";

const COLOURS = { kept: "var(--kept)", removed: "var(--accent)", "removed, unobserved": "var(--outlier)" };

/** @typedef {keyof typeof COLOURS} Fate */

/**
 * @param {Row} pruning
 * @param {number[]} layers
 * @param {number[]} experts
 */
function fateMap({ removed, unobserved }, layers, experts) {
  const namesOf = (/** @type {number[][]} */ cells) => new Set(cells.map((cell) => cell.join(":")));
  const [gone, unknown] = [namesOf(removed), namesOf(unobserved)];
  const names = layers.flatMap((layer) => experts.map((expert) => `${layer}:${expert}`));
  /** @type {Fate[]} */
  const fates = names.map((name) => (unknown.has(name) ? "removed, unobserved" : gone.has(name) ? "removed" : "kept"));
  return new HeatMap("cell", [], () => ({
    title: `${formatCount(gone.size)} of ${counted(names.length, "expert")} were removed`,
    rows: { title: "Layer", names: layers },
    columns: { title: "Expert", names: experts },
    colouring: () => ({
      colours: fates.map((fate) => COLOURS[fate]),
      legend: [...new Set(fates)].sort().map((fate) => swatch(COLOURS[fate], fate)),
    }),
    describe: (cell) => `${names[cell]} is ${fates[cell]}`,
    notes: ["The experts have their ids in the original model."],
  }));
}

/** @param {Row} pruning */
function removedSection(pruning) {
  const { removed, unobserved, kept } = pruning;
  const layers = Object.keys(kept).map(Number);
  const byLayer = Map.groupBy(/** @type {number[][]} */ (removed), ([layer]) => layer);
  const rows = layers.map((layer) => ({ layer, experts: byLayer.get(layer)?.map(([, expert]) => expert) ?? [] }));
  const experts = indices(kept[layers[0]].length + rows[0].experts.length);
  const columns = [
    column("Layer", "layer"),
    { title: "Removed", show: (/** @type {Row} */ row) => row.experts.join(", ") },
  ];
  const unknown =
    `The sweep's corpus says nothing about ${formatCount(unobserved.length)} of them` +
    (pruning.held_out ? "." : ", so the figures above leave out their loss.");
  return section(
    "removed",
    "Removed experts",
    unobserved.length > 0 && caution(unknown),
    el(
      experts.length > WIDE_MAP ? "div.stacked" : "div.with-aside",
      {},
      fateMap(pruning, layers, experts).element,
      tableView(rows, columns, { pageSize: 12 }),
    ),
  );
}

/** @param {Report} report */
export function pruneSections({ summary }) {
  const how = note(
    `All the removed experts were masked at once, on ${summary.held_out ? "held-out text" : "the sweep's own corpus"}.`,
    summary.rounds > 1 && ` They were chosen in ${summary.rounds} rounds.`,
  );
  return [section("joint", "Joint effect", scoreTiles(summary.joint), how), removedSection(summary)];
}
