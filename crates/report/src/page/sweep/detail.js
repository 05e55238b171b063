// One expert's figures, and the tokens that it matters most for.

/** @import { Fact } from "#page/base/blocks.js" */
/** @import { Row } from "#page/base/format.js" */
/** @import { Report } from "#page/data/report.js" */
/** @import { Figure } from "#page/sweep/figures.js" */
/** @import { Cell } from "#page/sweep/map.js" */
/** @import { Selection } from "#page/sweep/selection.js" */
/** @import { Column } from "#page/tables/columns.js" */
import { caution, factList, note } from "#page/base/blocks.js";
import { el } from "#page/base/dom.js";
import {
  formatCell,
  formatChange,
  formatCount,
  formatInterval,
  formatNumber,
  formatShare,
  isMissing,
  marked,
} from "#page/base/format.js";
import { whyUnknown } from "#page/sweep/causal-map.js";
import { basisOf, EFFECTS, read } from "#page/sweep/figures.js";
import { counting } from "#page/sweep/map.js";
import { partName } from "#page/sweep/selection.js";
import { column, effectColumn } from "#page/tables/columns.js";
import { tableView } from "#page/tables/view.js";
import { contextView, itemColumn, tokenColumn } from "#page/text/tokens.js";

const [KL] = EFFECTS;

/**
 * Returns the facts of a cell's effects.
 * @param {(field: string) => Row} rowOf Gives the row to take each effect from
 * @returns {Fact[]}
 */
function effectFacts(rowOf) {
  const main = rowOf(KL.field);
  /** @type {(figure: Figure) => Fact[]} */
  const effect = ({ field, name, format }) => {
    const row = rowOf(field);
    return [
      [name, marked(format(row[field]), row.is_estimate)],
      [`95% interval of ${name}`, formatInterval(row, field)],
      row !== main && [`${name} is based on`, basisOf(row)],
    ];
  };
  return [
    !main.unobserved && ["Based on", basisOf(main)],
    ...EFFECTS.flatMap(effect),
    main.method === "gradient"
      ? ["First-order ΔNLL", marked(formatChange(main.first_order_nll), true)]
      : ["Flips", marked(formatCount(main.flips), main.is_estimate)],
    !isMissing(main.noise_kl) && ["KL of noise alone", formatNumber(main.noise_kl)],
  ];
}

/**
 * @param {Cell | undefined} cell
 * @param {Selection} selection
 */
export function figuresOf(cell, { isCausal, forPart }) {
  if (!cell) return caution("This expert was not swept.");
  const { first, check } = cell;
  const best = read(cell, KL);
  const other = best.row === first ? check : first;
  return [
    el("h3", {}, `Expert ${formatCell(cell)}${forPart}`),
    (isCausal ? isMissing(best.value) : first.unobserved) &&
      caution(`It is ${whyUnknown(best)}. Its effect is unknown.`),
    factList("facts", [
      ...(isCausal ? effectFacts((field) => counting(cell, field)) : []),
      !isMissing(first.replacement) && ["Swapped for expert", first.replacement],
      ["Tokens that chose it", `${formatCount(first.routed)} (${formatShare(first.frequency)})`],
      ["Mean gate", formatNumber(first.mean_gate)],
      ["Mean norm", formatNumber(first.mean_norm)],
      ["REAP", formatNumber(first.reap)],
    ]),
    other &&
      el(
        "div.other-measurement",
        {},
        el("h4", {}, `The ${other === first ? "first" : "second"} measurement, whose KL does not count`),
        factList(
          "facts",
          effectFacts(() => other),
        ),
      ),
  ];
}

/**
 * @param {Cell} cell
 * @param {Selection} selection
 * @param {Report} report
 */
export function peaksOf(cell, { map, part: { value: part }, figure }, report) {
  const among = part.index > 0 && ` (${partName(part)})`;
  const title = el("h3", {}, `The tokens that ${formatCell(cell)} matters most for`, among);
  if (!part.has_known_items)
    return [title, caution("The run folder no longer has its items, so their labels are not known.")];
  const row = counting(cell, KL.field);
  if (isMissing(row.kl)) return [title, note("None of this expert's tokens was measured, so they are not known.")];
  const isGradient = row.method === "gradient";
  const rows = map.peaks(part, row).map((peak) => {
    const context = map.contextOf(peak);
    return { ...peak, context, next: context?.tokens[peak.position - context.start + 1], is_estimate: isGradient };
  });
  if (rows.length === 0) return [title, note("The sweep found no such token for this expert.")];
  const { vocabulary } = report;
  /** @type {Column[]} */
  const columns = [
    { title: "Text, up to the token", show: ({ context, position }) => contextView(vocabulary, context, position) },
    tokenColumn(vocabulary, "Next token", "next"),
    effectColumn(isGradient ? "Estimated KL there" : "KL there", "kl", formatNumber, "In nats"),
    itemColumn(report),
    column("Position", "position"),
  ];
  const meaning = isGradient
    ? "Gradients estimate what the expert's work at the marked token does to all later predictions."
    : `Without the expert, the prediction after the marked token changes most (${basisOf(row)}).`;
  const byKl =
    figure.value === KL ? "" : " The tokens are ranked by KL, since a sweep keeps no other figure of a token.";
  return [title, note(`${meaning} Each item offers only its strongest token.${byKl}`), tableView(rows, columns)];
}
