// What `explain` found: its verdict with the rule, and then the suspects and the repairs that the verdict rests on.

/** @import { Content } from "#page/base/dom.js" */
/** @import { Row, Value } from "#page/base/format.js" */
import { cautionList, factList, list, note, panel, section } from "#page/base/blocks.js";
import { el } from "#page/base/dom.js";
import {
  counted,
  formatCount,
  formatName,
  formatNumber,
  formatShare,
  formatStage,
  isMissing,
  NOT_MEASURED,
} from "#page/base/format.js";
import { TALLY_COLUMNS, verdictBadge } from "#page/compare/verdict.js";
import { barColumn, column, intervalColumn, measuredColumns } from "#page/tables/columns.js";
import { tableView } from "#page/tables/view.js";

/**
 * Lists the clauses of the rule, and stresses the one that gave the verdict.
 * @param {Row} summary
 */
function rulePanel({ rule, verdict }) {
  const clauses = String(rule).split(". ");
  const entries = clauses.map((clause) => (clause.startsWith(`${verdict}:`) ? el("b", {}, clause) : clause));
  return panel("rule", "The rule", list(entries));
}

/**
 * @param {Row} summary
 * @param {Content} differences
 */
export function causeSection(summary, differences) {
  const { verdict, reason, routing, suspects, stages_checked: checked, notes } = summary;
  return section(
    "cause",
    "Verdict",
    factList("tiles", [
      ["Verdict", verdictBadge(verdict), reason],
      [
        "Suspects",
        checked > 0 ? formatCount(suspects.length) : NOT_MEASURED,
        `in ${counted(checked, "stage")} checked`,
      ],
      ["Routing's share", formatShare(routing?.share), "of the KL"],
    ]),
    el("div.halves", {}, rulePanel(summary), panel("first", "The first difference", differences)),
    cautionList("Notes:", notes),
  );
}

/** @param {Row} summary */
function suspectsPanel({ suspects, stages, stages_checked: checked, unchecked, dump_whole: wanted }) {
  // A suspect always has its errors, so a null here stands for an infinity.
  const error = (/** @type {Value} */ value) => (isMissing(value) ? "not finite" : formatNumber(value));
  const beyond = (/** @type {Row} */ row) => `${formatCount(row.rows_beyond)} of ${formatCount(row.rows)}`;
  const columns = [
    { title: "Stage", show: formatStage },
    column("Check", "check"),
    column("Median error", "median", error),
    column("Its limit", "median_limit"),
    column("Worst error", "worst", error),
    column("Its limit", "worst_limit"),
    { ...column("Rows beyond", "rows_beyond"), show: beyond },
    column("Worst item", "item"),
    column("Position", "position"),
  ];
  const finding =
    suspects.length > 0
      ? "These err by more than rounding explains, in the order of computation."
      : "None errs by more than rounding explains.";
  const recomputed = `${checked} of ${counted(stages, "stage")} were recomputed from the candidate's own input.`;
  return panel(
    "suspects",
    "Suspects",
    note(checked > 0 ? `${recomputed} ${finding}` : "No stage could be checked."),
    suspects.length > 0 && tableView(suspects, columns, { pageSize: 10 }),
    cautionList("Not checked:", unchecked),
    cautionList("Record these whole next:", wanted.map(formatStage)),
  );
}

/** @param {Row} routing */
function routingPanel({ rerun, kl, kl_replayed, flips, flips_replayed, sets_changed }) {
  const replayed = note(
    `When the ${rerun} runs with the other side's experts, the KL goes from ${formatNumber(kl)} to `,
    `${formatNumber(kl_replayed)}, and the flips from ${formatCount(flips)} to ${formatCount(flips_replayed)}. `,
    `${formatShare(sets_changed)} of the expert sets differ.`,
  );
  return panel("routing", "Routing's share", replayed);
}

/** @param {Row[]} repairs */
function repairsPanel(repairs) {
  const columns = measuredColumns(repairs, [
    column("Repaired", "repair", formatName),
    repairs.some(({ source }) => source !== "rerun") && column("From", "source"),
    ...TALLY_COLUMNS,
    column("Remaining", "remaining", formatShare, "The share of the unrepaired KL, or of the flips if there is no KL"),
    intervalColumn("remaining", "95%", formatShare),
    column("Of the median", "median_remaining", formatShare, "The share of the median position's KL"),
    intervalColumn("median_remaining", "Median's 95%", formatShare),
    barColumn(repairs, "remaining"),
  ]);
  const meaning = "Each row gives one kind of operation the reference's precision and weights, or is a patched build.";
  return panel("repairs", "Repairs", note(meaning), tableView(repairs, columns));
}

/** @param {Row} summary */
export function evidenceSection(summary) {
  const { routing, repairs } = summary;
  const panels = [
    suspectsPanel(summary),
    routing && routingPanel(routing),
    repairs.length > 0 && repairsPanel(repairs),
  ];
  return section("evidence", "Suspects and repairs", panels);
}
