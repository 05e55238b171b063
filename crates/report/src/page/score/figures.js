// The figures of a score, over all items and by label.

/** @import { Fact } from "#page/base/blocks.js" */
/** @import { Row } from "#page/base/format.js" */
/** @import { Report } from "#page/data/report.js" */
import { factList, note, panel, section } from "#page/base/blocks.js";
import {
  counted,
  formatChange,
  formatCount,
  formatGroup,
  formatInterval,
  formatNumber,
  formatShare,
  isMissing,
} from "#page/base/format.js";
import { CHANGE_HINT, column, intervalColumn, KL_HINT, measuredColumns, whiskerColumn } from "#page/tables/columns.js";
import { cutNotice, tableView } from "#page/tables/view.js";

const FIGURES = [
  { name: "NLL", field: "nll", format: formatNumber },
  { name: "Perplexity", field: "perplexity", format: formatNumber },
  { name: "Token accuracy", field: "token_accuracy", format: formatShare },
  { name: "Choice accuracy", field: "choice_accuracy", format: formatShare },
  { name: "Choice accuracy per token", field: "choice_accuracy_per_token", format: formatShare },
];

/** @param {Row} figures */
export function intervalDetail(figures) {
  return isMissing(figures.delta_nll_low) ? "no interval" : `95%: ${formatInterval(figures, "delta_nll")}`;
}

/**
 * Returns the figures of a score, and what the change did if there was one.
 * @param {Row} figures
 */
export function scoreTiles(figures) {
  const isAltered = !isMissing(figures.untouched_nll);
  /** @type {(figure: (typeof FIGURES)[number]) => Fact} */
  const tile = ({ name, field, format }) => [
    name,
    format(figures[field]),
    isAltered && `untouched ${format(figures[`untouched_${field}`])}`,
  ];
  const questions = isMissing(figures.questions) ? "" : `, with ${counted(figures.questions, "question")}`;
  return [
    note(
      `Over ${counted(figures.tokens, "scored token")} in ${counted(figures.items, "item")}${questions}. `,
      "NLL and KL are in nats a token.",
    ),
    factList("tiles", [
      isAltered && ["KL", formatNumber(figures.kl), "from the untouched model"],
      isAltered && ["ΔNLL", formatChange(figures.delta_nll), intervalDetail(figures)],
      isAltered && ["Flips", formatCount(figures.flips), "of the likeliest token"],
      ...FIGURES.filter(({ field }) => questions || !field.startsWith("choice")).map(tile),
    ]),
  ];
}

/** @param {Report} report */
export function labelsSection(report) {
  const table = report.table("labels");
  const rows = table.rows();
  if (rows.length === 0) return null;
  const label = { title: "Label", value: formatGroup, show: formatGroup };
  const change = measuredColumns(rows, [
    label,
    column("KL", "kl", formatNumber, KL_HINT),
    column("ΔNLL", "delta_nll", formatChange, CHANGE_HINT),
    intervalColumn("delta_nll"),
    whiskerColumn(rows, "delta_nll"),
    column("Flips", "flips", formatCount),
  ]);
  const figures = measuredColumns(rows, [
    label,
    column("Items", "items", formatCount),
    column("Tokens", "tokens", formatCount),
    ...FIGURES.flatMap(({ name, field, format }) => [
      column(name, field, format),
      column(`${name}, untouched`, `untouched_${field}`, format),
    ]),
  ]);
  const isAltered = !isMissing(report.summary.untouched_nll);
  return section(
    "labels",
    "By label",
    cutNotice(table),
    isAltered && panel("changes", "The change from the untouched model", tableView(rows, change)),
    panel("figures", "The figures", tableView(rows, figures)),
  );
}
