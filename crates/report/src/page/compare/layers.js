// How the error and the choice of experts differ between two runs, layer by layer.

/** @import { Row, Value } from "#page/base/format.js" */
/** @import { ScaleKind } from "#page/charts/colours.js" */
/** @import { Report } from "#page/data/report.js" */
import { oneOf } from "#page/base/address.js";
import { note, panel, section } from "#page/base/blocks.js";
import { chooser } from "#page/base/controls.js";
import { el } from "#page/base/dom.js";
import { formatNumber, formatShare, formatShareTick, formatStage, formatTick, isMissing } from "#page/base/format.js";
import { indices } from "#page/base/numbers.js";
import { figureColouring } from "#page/charts/colours.js";
import { HeatMap } from "#page/charts/heat-map.js";
import { layerChart } from "#page/charts/layers.js";
import { column, measuredColumns } from "#page/tables/columns.js";
import { sortedRows } from "#page/tables/sorting.js";
import { tableView } from "#page/tables/view.js";

/** @type {{field: string, name: string, kind: ScaleKind, format: (value: Value) => string}[]} */
const STAGE_FIGURES = [
  { field: "error", name: "Mean error", kind: "log", format: formatNumber },
  { field: "ulps", name: "Worst ULPs", kind: "log", format: formatNumber },
  { field: "share_differing", name: "Rows differing", kind: "linear", format: formatShare },
  { field: "sum_drift", name: "Drift of the sum", kind: "log", format: formatNumber },
];

/**
 * Lists the stages in the order of computation. Not every layer has every stage, so each goes after the one it follows.
 * @param {Row[]} rows
 */
function orderedStages(rows) {
  /** @type {string[]} */
  const stages = [];
  for (const [index, { layer, stage }] of rows.entries()) {
    const before = rows[index - 1]?.layer === layer ? stages.indexOf(rows[index - 1].stage) : -1;
    if (!stages.includes(stage)) stages.splice(before + 1, 0, stage);
  }
  return stages;
}

/** @param {Row[]} rows The rows of the table `stages` that are within layers */
function stageMap(rows) {
  const figures = STAGE_FIGURES.filter(({ field }) => rows.some((row) => !isMissing(row[field])));
  if (figures.length === 0) return null;
  const figure = oneOf("figure", figures, ({ field }) => field);
  const [layers, stages] = [[...new Set(rows.map(({ layer }) => layer))], orderedStages(rows)];
  const byName = new Map(rows.map((row) => [formatStage(row), row]));
  const names = stages.flatMap((stage) => layers.map((layer) => formatStage({ layer, stage })));
  const map = new HeatMap("stage", [figure], () => {
    const { field, name, kind, format } = figure.value;
    const values = names.map((own) => byName.get(own)?.[field]);
    const scale =
      kind === "log" ? { title: `${name} (log scale)`, format: formatTick } : { title: name, format: formatShare };
    return {
      title: `${name} by layer and stage`,
      rows: { title: "Stage", names: stages },
      columns: { title: "Layer", names: layers },
      colouring: () => figureColouring(values, { ...scale, kind, missing: "not measured", isFenced: false }),
      describe: (cell) =>
        `${name} at ${names[cell]}: ${isMissing(values[cell]) ? "not measured" : format(values[cell])}`,
      initial: sortedRows(indices(names.length), (cell) => values[cell], -1)[0],
    };
  });
  const list = chooser("Figure", figure, figures, ({ name }) => name);
  return [el("div.controls", {}, list), map.element];
}

/** @param {Report} report */
export function stagesSection(report) {
  /** @type {(row: Row) => Row} */
  const withShare = (row) => ({ ...row, share_differing: row.rows > 0 ? row.differing / row.rows : null });
  const rows = report.table("stages").rows().map(withShare);
  if (rows.length === 0) return null;
  const outside = rows.filter((row) => isMissing(row.layer));
  const figures = STAGE_FIGURES.map(({ name, field, format }) => column(name, field, format));
  const columns = measuredColumns(outside, [column("Stage", "stage"), ...figures]);
  const layers = report.table("layers").rows();
  const growth = {
    title: "Mean error at each layer's last stage",
    format: formatNumber,
    axis: { zero: true, label: "Mean error" },
  };
  return section(
    "stages",
    "Error by layer and stage",
    note(
      "A row's error is its distance from the reference's, over that one's norm. ",
      "It includes what the stage inherits from earlier ones.",
    ),
    stageMap(rows.filter((row) => !isMissing(row.layer))),
    el(
      "div.halves",
      {},
      layers.some(({ error }) => error > 0) && el("div.growth", {}, layerChart(layers, "error", growth)),
      outside.length > 0 && panel("outside", "Outside the layers", tableView(outside, columns)),
    ),
  );
}

/**
 * @param {Report} report
 * @param {Row} comparison
 */
export function overlapSection(report, { overlap, top_k: topK, full_agreement: agreement }) {
  if (isMissing(overlap)) return null;
  const rows = report.table("layers").rows();
  const upTo = (/** @type {string} */ field, /** @type {number} */ best) => [
    Math.min(0.99 * best, ...rows.map((row) => row[field] ?? Infinity)),
    best,
  ];
  const shared = layerChart(rows, "overlap", {
    title: "Experts that both chose",
    format: formatNumber,
    axis: { label: `Experts, of ${topK}`, domain: upTo("overlap", topK) },
  });
  const alike = layerChart(rows, "full_agreement", {
    title: "Tokens with the same experts",
    format: formatShare,
    axis: { label: "Share of tokens", domain: upTo("full_agreement", 1), tickFormat: formatShareTick },
  });
  return section(
    "overlap",
    "Overlap by layer",
    note(
      `The routers share ${formatNumber(overlap)} of ${topK} experts, `,
      `and agree fully on ${formatShare(agreement)} of their decisions.`,
    ),
    el("div.halves", {}, el("div.shared", {}, shared), el("div.alike", {}, alike)),
  );
}
