// Reads the data, and fills the page with the job's sections.

const JOB_SECTIONS = new Map([
  ["run", generationSections],
  ["record", generationSections],
  ["score", scoreSections],
  ["sweep", sweepSections],
  ["compare", compareSections],
  ["explain", explainSections],
  ["prune", pruneSections],
  ["patch", patchSections],
]);

/** What the engine gathered from the run folder. */
class Report {
  constructor({ job, against, summary, tables, pieces, contexts, peaks, routes }) {
    Object.assign(this, { job, against, summary, peaks: peaks ?? [], routes: routes ?? [] });
    this.tables = tables.map((stored) => new Table(stored));
    this.vocabulary = new Vocabulary(pieces ?? {}, contexts ?? {});
    const named = this.table("items") ?? this.table("prompts");
    const ids = named?.column("id") ?? [];
    this.itemIds = new Map(named?.column("item").map((item, index) => [item, ids[index]]));
  }

  /**
   * One of the job's own tables.
   * @param {string} name
   * @returns {Table | undefined}
   */
  table(name) {
    return this.tables.find((table) => table.probe === null && table.name === name);
  }

  /** The columns that say where a token is. @returns {Column[]} */
  placeColumns() {
    const itemName = (item) => [
      item,
      hasOwnId(item, this.itemIds.get(item)) && el("span.item-id", {}, ` ${formatName(this.itemIds.get(item))}`),
    ];
    return [column("Item", "item", itemName), column("Position", "position")];
  }
}

/** A page that failed must not pass for a complete one. @param {unknown} error */
function showFailure(error) {
  document.body.dataset.ready = "failed";
  const message = `This report could not be drawn in full (${error}). The run folder has the results.`;
  document.getElementById("report").prepend(el("p.failure", { role: "alert" }, message));
}

async function drawReport() {
  const report = new Report(JSON.parse(document.getElementById("data").textContent));
  const routes = await Promise.all(report.routes.map(Routes.open));
  const sections = [
    ...(JOB_SECTIONS.get(report.job)?.(report) ?? []),
    ...routes.map((dump, index) => routesSection(dump, index, report)),
    ...tableSections(report),
  ].filter(Boolean);
  const links = sections.map((part) => el("a", { href: `#${part.id}` }, part.firstChild.textContent));
  fill(document.getElementById("report"), el("nav", { "aria-label": "Sections" }, links), sections);
  Chart.drawAll();
  document.body.dataset.ready = "true";
}

addEventListener("error", (event) => showFailure(event.error ?? event.message));
drawReport().catch(reportError);
