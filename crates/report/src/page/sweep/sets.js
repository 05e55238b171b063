// A set of experts that is taken out at once, among random sets.

/** @import { Fact } from "#page/base/blocks.js" */
/** @import { Row } from "#page/base/format.js" */
/** @import { Report } from "#page/data/report.js" */
import { badge, caution, factList, note, section } from "#page/base/blocks.js";
import { chooser, live } from "#page/base/controls.js";
import { el } from "#page/base/dom.js";
import {
  counted,
  formatChange,
  formatCount,
  formatName,
  formatNumber,
  formatShare,
  isMissing,
  marked,
} from "#page/base/format.js";
import { intervalDetail } from "#page/score/figures.js";
import { basisColumn, basisOf } from "#page/sweep/figures.js";
import { partChoice, partName } from "#page/sweep/selection.js";
import {
  barColumn,
  CHANGE_HINT,
  column,
  effectColumn,
  intervalColumn,
  KL_HINT,
  measuredColumns,
  whiskerColumn,
} from "#page/tables/columns.js";
import { sortedRows } from "#page/tables/sorting.js";
import { cutNotice, tableView } from "#page/tables/view.js";

/**
 * Notes whether a set's figures are from a sample. No set is estimated from gradients.
 * @param {Row} set
 * @returns {Row}
 */
function withBasis(set) {
  return { ...set, is_estimate: set.scope === "token" && set.rerun < set.changed };
}

/** @param {Row} standing The set's figures on some items, with its rank there */
function standingTiles(standing) {
  /** @type {(title: string, pValue: number | null, kind: string) => Fact} */
  const rank = (title, pValue, kind) => {
    const sets = counted(standing[`${kind}_sets`], `${kind} set`);
    const asStrong = `${formatCount(standing[`${kind}_as_strong`])} of ${sets} as strong`;
    return [title, formatNumber(pValue, 3), !isMissing(pValue) && asStrong];
  };
  const { is_estimate: isEstimate } = standing;
  const basis = isEstimate && `, estimated from ${basisOf(standing)}`;
  return factList("tiles", [
    ["KL", marked(formatNumber(standing.kl), isEstimate), ["nats a token", basis]],
    ["ΔNLL", marked(formatChange(standing.delta_nll), isEstimate), intervalDetail(standing)],
    ["Median KL of random sets", marked(formatNumber(standing.random_median_kl), isEstimate)],
    rank("p-value", standing.p_value, "random"),
    standing.matched_sets > 0 && rank("p-value, matched", standing.matched_p_value, "matched"),
  ]);
}

/** @param {Row[]} sets */
function setsTable(sets) {
  const rows = sortedRows(sets, ({ kl }) => kl, -1);
  const columns = measuredColumns(rows, [
    column("Set", "kind", (kind) => (kind === "given" ? badge(kind, "plain") : kind)),
    column("Experts", "cells", (cells) => formatName(cells).replaceAll(",", ", ")),
    effectColumn("KL", "kl", formatNumber, KL_HINT),
    barColumn(rows, "kl"),
    effectColumn("ΔNLL", "delta_nll", formatChange, CHANGE_HINT),
    intervalColumn("delta_nll"),
    whiskerColumn(rows, "delta_nll"),
    effectColumn("Flips", "flips", formatCount),
    rows.some((row) => row.is_estimate) && basisColumn(),
    column("Frequency", "frequency", formatShare, "The mean share of all tokens that chose each of its experts"),
  ]);
  return tableView(rows, columns, { pageSize: 25 });
}

/** @param {Report} report */
export function setsSection(report) {
  const { together } = report.summary;
  const tablesOf = (/** @type {string} */ ending) =>
    [`sets${ending}`, `matched_sets${ending}`].flatMap((name) => report.find(name) ?? []);
  const [whole, labelled] = [tablesOf(""), tablesOf("_by_label")];
  const rowsOf = (/** @type {typeof whole} */ tables, /** @type {(index: number) => boolean} */ isWanted) =>
    tables.flatMap((table) => {
      const kindOf = (/** @type {Row} */ set) =>
        table.name.startsWith("matched") ? "matched" : set.is_random ? "random" : "given";
      return table
        .rows()
        .filter((_, index) => isWanted(index))
        .map((set) => ({ ...withBasis(set), kind: kindOf(set) }));
    });

  // A table by label has a row for each value, for one set after another. An older summary lists no values.
  const count = labelled.length > 0 ? labelled[0].total / whole[0].total : 0;
  /** @type {Row[]} */
  const values = together.labels ?? labelled[0]?.rows().slice(0, count) ?? [];
  const parts = [together, ...values];
  const part = partChoice(parts);
  const draw = () => {
    const index = parts.indexOf(part.value) - 1;
    const tiles = standingTiles(withBasis(together.labels?.[index] ?? together));
    const scope = note(`These figures are for ${partName(together.labels ? part.value : together)}.`);
    if (index < 0)
      return [scope, tiles, whole.map(cutNotice), el("div.sets", {}, setsTable(rowsOf(whole, () => true)))];
    const sets = labelled.some(({ isCut }) => isCut)
      ? caution("The sets by label are too many for a report. The run folder has the table sets_by_label.")
      : setsTable(rowsOf(labelled, (row) => row % count === index));
    return [scope, tiles, el("div.sets", {}, sets)];
  };
  return section(
    "sets",
    "The set among random ones",
    note(
      "Each random set has as many experts from the same layers.",
      together.matched_sets > 0 && " In a matched set, they are also chosen about as often as the given ones.",
    ),
    el("div.controls", {}, chooser("Items", part, parts, partName)),
    live("div", [part], draw),
  );
}
