// Puts the page of activation patching together: its map, its strongest patches and its baselines.

/** @import { Row } from "#page/base/format.js" */
/** @import { Report } from "#page/data/report.js" */
import { oneOf } from "#page/base/address.js";
import { section } from "#page/base/blocks.js";
import { chooser, live } from "#page/base/controls.js";
import { el } from "#page/base/dom.js";
import { formatName, formatNumber } from "#page/base/format.js";
import { HeatMap } from "#page/charts/heat-map.js";
import { patchGrid, strength } from "#page/patch/map.js";
import { column, measuredColumns } from "#page/tables/columns.js";
import { cutNotice, tableView } from "#page/tables/view.js";
import { itemColumn, tokenColumn } from "#page/text/tokens.js";

/**
 * Returns the patches on the page. If the table was cut within an item, that item is left out, since a mean or a
 * strongest expert from some of its patches would be wrong.
 * @param {Report} report
 */
function wholeItems(report) {
  const table = report.table("patches");
  const rows = table.rows();
  const whole = rows.filter(({ item }) => item !== rows[rows.length - 1].item);
  return table.isCut && whole.length > 0 ? whole : rows;
}

/**
 * @param {Report} report
 * @param {Row[]} patches
 */
function mapSection(report, patches) {
  const { vocabulary } = report;
  const [sites, patched] = [[...new Set(patches.map(({ stage }) => stage))], new Set(patches.map(({ item }) => item))];
  /** @type {(number | null)[]} */
  const items = patched.size > 1 ? [null, ...patched] : [...patched];
  const [site, item] = [oneOf("site", sites), oneOf("item", items)];
  const ofSite = () => patches.filter(({ stage }) => stage === site.value);
  const map = new HeatMap("patch", [site, item], () => patchGrid(report, ofSite(), item.value));

  const itemName = (/** @type {number | null} */ own) =>
    own === null ? "Mean of all" : formatName(report.ownId(own) ?? own);
  const forgetCell = () => map.choice.set(null);
  const lists = [chooser("Site", site, sites, String, forgetCell), chooser("Item", item, items, itemName, forgetCell)];
  const columns = [
    column("Position", "position"),
    tokenColumn(vocabulary, "Prompt", "token"),
    tokenColumn(vocabulary, "Donor", "donor_token"),
  ];
  const alignment = live("div", [item], () => {
    const pairs = report
      .table("alignment")
      .rows()
      .filter((pair) => pair.item === item.value);
    return pairs.length > 0 && tableView(pairs, columns, { pageSize: 12 });
  });
  return section(
    "map",
    "What each patch recovers",
    cutNotice(report.table("patches")),
    el("div.controls", {}, lists),
    el("div.with-aside", {}, map.element, alignment),
  );
}

/**
 * @param {Report} report
 * @param {Row[]} patches
 */
function strongestSection(report, patches) {
  const pairs = report.table("alignment").rows();
  const tokens = new Map(pairs.map(({ item, position, token }) => [`${item}:${position}`, token]));
  const rows = patches
    .filter(({ changed }) => changed)
    .map((patch) => ({ ...patch, token: tokens.get(`${patch.item}:${patch.position}`) }))
    .sort((a, b) => strength(b) - strength(a));
  const columns = measuredColumns(rows, [
    itemColumn(report),
    column("Site", "stage"),
    column("Layer", "layer"),
    column("Expert", "expert"),
    column("Position", "position"),
    tokenColumn(report.vocabulary, "Token", "token"),
    column("Metric", "metric", formatNumber),
    column("Recovered", "recovered", formatNumber),
  ]);
  const table = tableView(rows, columns, { pageSize: 10 });
  return section("strongest", "The strongest patches", cutNotice(report.table("patches")), table);
}

/** @param {Report} report */
function baselinesSection(report) {
  const columns = [
    itemColumn(report),
    tokenColumn(report.vocabulary, "Target", "target"),
    tokenColumn(report.vocabulary, "Contrast", "contrast"),
    column("After the prompt", "prompt_metric", formatNumber),
    column("After the donor", "donor_metric", formatNumber),
  ];
  const table = tableView(report.table("baselines").rows(), columns, { pageSize: 10 });
  return section("baselines", "The metric without a patch", table);
}

/** @param {Report} report */
export function patchSections(report) {
  const patches = wholeItems(report);
  return [
    patches.length > 0 && mapSection(report, patches),
    strongestSection(report, patches),
    baselinesSection(report),
  ];
}
