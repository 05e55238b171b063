// The text that `run` or `record` generated.

/** @import { Report } from "#page/data/report.js" */
import { section } from "#page/base/blocks.js";
import { el, lines } from "#page/base/dom.js";
import { formatName } from "#page/base/format.js";
import { column, measuredColumns } from "#page/tables/columns.js";
import { cutNotice, tableView } from "#page/tables/view.js";

const STOPS = new Map([
  ["end_token", "end token"],
  ["max_tokens", "token limit"],
  ["stop_text", "stop text"],
]);

/** @param {Report} report */
export function generationsSection(report) {
  const table = report.find("generations");
  if (!table || table.total === 0) return null;
  const rows = table.rows();
  const columns = measuredColumns(rows, [
    column("Item", "item"),
    column("Id", "id", formatName),
    column("Text", "text", (text) => el("span.generated", {}, lines(formatName(text)))),
    column("Stopped by", "stop", (stop) => el("span.unbroken", {}, STOPS.get(stop) ?? formatName(stop))),
  ]);
  return section("generations", "Generated text", cutNotice(table), tableView(rows, columns, { pageSize: 10 }));
}
