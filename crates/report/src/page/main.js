// Reads the data, and fills the page with the job's sections.

/** @import { Content } from "#page/base/dom.js" */
import { el, fill } from "#page/base/dom.js";
import { keepFitted } from "#page/base/fitting.js";
import { compareSections, explainSections } from "#page/compare/sections.js";
import { Report } from "#page/data/report.js";
import { generationsSection } from "#page/generations.js";
import { addNavigation } from "#page/navigation.js";
import { patchSections } from "#page/patch/sections.js";
import { pruneSections } from "#page/prune.js";
import { routesSections } from "#page/routes/sections.js";
import { scoreSections } from "#page/score/sections.js";
import { sweepSections } from "#page/sweep/sections.js";
import { storedSections } from "#page/tables/stored.js";

/** @type {Record<string, (report: Report) => Content | Promise<Content>>} */
const JOB_SECTIONS = {
  run: generationsSection,
  record: generationsSection,
  score: scoreSections,
  sweep: sweepSections,
  compare: compareSections,
  explain: explainSections,
  prune: pruneSections,
  patch: patchSections,
};

const [main, data] = ["report", "data"].map((id) => /** @type {HTMLElement} */ (document.getElementById(id)));

/**
 * A page that failed must not pass for a complete one.
 * @param {unknown} error
 */
function showFailure(error) {
  document.body.dataset.ready = "failed";
  const message = `This report could not be drawn in full (${error}). The run folder has the results.`;
  main.prepend(el("p.failure", { role: "alert" }, message));
}

async function drawReport() {
  const report = new Report(JSON.parse(data.textContent));
  fill(main, await JOB_SECTIONS[report.data.job](report), await routesSections(report), storedSections(report));
  addNavigation(main);
  keepFitted();
  // An error in drawing a chart does not reach this function, and has already marked the page.
  document.body.dataset.ready ??= "true";
}

addEventListener("error", (event) => showFailure(event.error ?? event.message));
addEventListener("unhandledrejection", (event) => showFailure(event.reason));
await drawReport().catch(reportError);
