// Whether two runs agree, where they first differ, and each flip of a token.

/** @import { Content } from "#page/base/dom.js" */
/** @import { Row } from "#page/base/format.js" */
/** @import { Report } from "#page/data/report.js" */
import { badge, caution, cautionList, factList, note, panel, section } from "#page/base/blocks.js";
import { el } from "#page/base/dom.js";
import {
  counted,
  formatCount,
  formatName,
  formatNumber,
  formatStage,
  isMissing,
  NOT_MEASURED,
} from "#page/base/format.js";
import { column, measuredColumns } from "#page/tables/columns.js";
import { cutNotice, tableView } from "#page/tables/view.js";
import { chip, contextView, itemColumn, tokenColumn } from "#page/text/tokens.js";

const GAP_HINT = "The candidate's best logit less its logit for the reference's token";

const BAND_HINT = "Whether the prompt's first flip has a gap within the band. A later flip can still be hard";

export const TALLY_COLUMNS = [
  column("Flips", "flips", formatCount),
  column("Near-ties", "near_ties", formatCount),
  column("Hard", "hard", formatCount),
  column("Worst gap", "worst_gap", formatNumber, GAP_HINT),
  column("KL", "kl", formatNumber, "The mean of KL(reference ‖ candidate), in nats"),
];

/** @param {string} verdict */
export function verdictBadge(verdict) {
  return badge(verdict, ["pass", "sound"].includes(verdict) ? "good" : verdict === "fail" ? "bad" : "plain");
}

/** @param {Row} place */
function formatPlace({ item, position, decode_position: decode }) {
  const where = `item ${item}, position ${position}`;
  if (isMissing(decode)) return where;
  return decode < 0 ? `${where} (in the prompt)` : `${where} (decode position ${decode})`;
}

/**
 * Lists where the two runs first differ in each way, with the token there if the run folder has it.
 * @param {Report} report
 * @param {Row} comparison
 */
export function firstDifferences(report, comparison) {
  const { vocabulary } = report;
  const size = (/** @type {Row} */ { ulps, ulps_at_least: bound, non_finite: isBroken }) => {
    if (isBroken) return ", where only one side is finite";
    if (!isMissing(ulps)) return `, by ${formatNumber(ulps)} ${comparison.ulps_of} ULPs`;
    return isMissing(bound) ? "" : `, by at least ${formatNumber(bound)} ${comparison.ulps_of} ULPs`;
  };
  /** @type {(name: string, first: Row | null, describe: (first: Row) => Content) => [string, Content, Content?]} */
  const fact = (name, first, describe) => {
    if (!first) return [name, "none found"];
    const context = report.contextAt(first);
    return [name, describe(first), context && contextView(vocabulary, context, first.position)];
  };
  const ofStage = (/** @type {Row} */ first) => `${formatStage(first)}, ${formatPlace(first)}${size(first)}`;
  const ofRoute = (/** @type {Row} */ first) => `layer ${first.layer}, ${formatPlace(first)}`;
  const ofFlip = (/** @type {Row} */ flip) => [
    isMissing(flip.chosen) ? "logits that are not finite" : chip(vocabulary, flip.chosen),
    [" instead of ", chip(vocabulary, flip.expected), `, after ${formatPlace(flip)}`],
  ];
  const hasStages = comparison.rows_compared > 0;
  const beyond = `First beyond ${formatNumber(comparison.rounding_ulps)} ULPs`;
  const facts = factList("facts", [
    hasStages && fact("First other bits", comparison.first_divergence, ofStage),
    hasStages && fact(beyond, comparison.first_beyond_rounding, ofStage),
    !isMissing(comparison.overlap) && fact("First other experts", comparison.first_route_difference, ofRoute),
    !isMissing(comparison.flips) && fact("First other token", comparison.first_flips[0], ofFlip),
  ]);
  const order = "Bits and experts are first by layer. A higher layer may differ at an earlier token.";
  return [facts, Boolean(comparison.first_divergence ?? comparison.first_route_difference) && note(order)];
}

/**
 * @param {Report} report
 * @param {Row} comparison
 * @param {string} title
 * @param {Content} differences
 */
export function gateSection(report, comparison, title, differences) {
  const { reference, candidate, band_gate: gate } = comparison;
  const side = (/** @type {Row} */ { name, format, engine, precision, items, mapping }) => [
    el("code", {}, name),
    ` (${[format, engine, precision, counted(items, "item"), ...mapping].filter(Boolean).join(", ")})`,
  ];
  const prompts = report.table("prompts");
  const rows = prompts.rows();
  const columns = measuredColumns(rows, [
    column("Item", "item"),
    column("Id", "id", formatName),
    column("Compared", "compared", formatCount),
    column("Free divergences", "free_divergences", formatCount),
    ...TALLY_COLUMNS,
    column("In band", "in_band", (isIn) => (isMissing(isIn) ? NOT_MEASURED : isIn ? "yes" : "no"), BAND_HINT),
    column("Final logits' gap", "final_logits_gap"),
  ]);
  const inBand = gate && `${gate.in_band} of ${counted(gate.prompts, "prompt")} in band`;
  return section(
    "verdict",
    title,
    factList("tiles", [
      ["Gate", verdictBadge(comparison.verdict)],
      Boolean(gate) && ["Band gate", inBand, "vllm.cpp's rule, which does not change the verdict"],
      ["Hard flips", formatCount(comparison.hard), `in ${counted(comparison.compared, "decode position")}`],
      ["Near-ties", formatCount(comparison.near_ties), "within the band"],
      ["Worst gap", formatNumber(comparison.worst_gap), "nats"],
      ["KL", formatNumber(comparison.kl), "nats a position"],
      ["Free divergences", formatCount(comparison.free_divergences), "when each runs on its own"],
    ]),
    factList("facts", [
      ["Reference", side(reference)],
      ["Candidate", side(candidate)],
    ]),
    differences,
    cautionList("Not compared:", comparison.not_compared),
    panel("prompts", "By prompt", cutNotice(prompts), tableView(rows, columns, { pageSize: 10 })),
  );
}

/**
 * @param {Report} report
 * @param {Row} comparison
 */
export function flipsSection(report, comparison) {
  const table = report.table("flips");
  if (table.total === 0) return null;
  const { vocabulary } = report;
  const rows = table.rows().sort((a, b) => b.hard - a.hard);
  const chosenView = (/** @type {Row} */ { chosen }) =>
    isMissing(chosen) ? "logits not finite" : chip(vocabulary, chosen);
  const kindView = (/** @type {Row} */ { hard }) => (hard ? badge("hard", "bad") : el("span.unbroken", {}, "near-tie"));
  const columns = measuredColumns(rows, [
    { title: "Text before it", show: (row) => contextView(vocabulary, report.contextAt(row), row.position) },
    tokenColumn(vocabulary, "Expected", "expected"),
    { title: "Chosen", value: ({ chosen }) => (isMissing(chosen) ? "NaN" : vocabulary.text(chosen)), show: chosenView },
    { title: "Flip", value: ({ hard }) => (hard ? "hard" : "near-tie"), show: kindView },
    column("Gap", "gap", formatNumber, GAP_HINT),
    column("Head margin", "head_margin", formatNumber, "The reference's best logit less its second"),
    column("Layers rerouted", "layers_rerouted", formatCount, "The layers in which this token has other experts"),
    column("Least cut margin", "least_cut_margin", formatNumber, "The closest of this token's routing decisions"),
    itemColumn(report),
    column("Position", "position"),
    column("Decode", "decode_position", formatNumber, "Which generated token this is"),
  ]);
  const unlisted = comparison.hard - rows.filter((row) => row.hard).length;
  return section(
    "flips",
    "Flips",
    note(
      "Given the reference's text, the candidate would choose another token than the expected one. ",
      "Hard flips come first.",
    ),
    cutNotice(table),
    unlisted > 0 && caution(`The rows left out have ${counted(unlisted, "hard flip")}.`),
    tableView(rows, columns),
  );
}
