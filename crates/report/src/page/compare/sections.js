// Puts the pages of `compare` and `explain` together.

/** @import { Row } from "#page/base/format.js" */
/** @import { Report } from "#page/data/report.js" */
import { causeSection, evidenceSection } from "#page/compare/cause.js";
import { overlapSection, stagesSection } from "#page/compare/layers.js";
import { firstDifferences, flipsSection, gateSection } from "#page/compare/verdict.js";

/**
 * @param {Report} report
 * @param {Row} comparison
 */
function details(report, comparison) {
  return [flipsSection(report, comparison), stagesSection(report), overlapSection(report, comparison)];
}

/** @param {Report} report */
export function compareSections(report) {
  const { summary } = report;
  return [gateSection(report, summary, "Verdict", firstDifferences(report, summary)), details(report, summary)];
}

/** @param {Report} report */
export function explainSections(report) {
  const { summary } = report;
  const { comparison } = summary;
  return [
    causeSection(summary, firstDifferences(report, comparison)),
    evidenceSection(summary),
    gateSection(report, comparison, "The comparison", null),
    details(report, comparison),
  ];
}
