// The strongest and the safest experts of the selection.

/** @import { Row } from "#page/base/format.js" */
/** @import { Reading } from "#page/sweep/figures.js" */
/** @import { Selection } from "#page/sweep/selection.js" */
/** @import { Column } from "#page/tables/columns.js" */
import { caution, note, panel, section } from "#page/base/blocks.js";
import { button, live } from "#page/base/controls.js";
import { counted, formatCell, formatCount } from "#page/base/format.js";
import { basisColumn, isEffect } from "#page/sweep/figures.js";
import { column, effectColumn, intervalColumn, measuredColumns } from "#page/tables/columns.js";
import { tableView } from "#page/tables/view.js";

export const RANKED = 10;

/**
 * Returns a column of links to experts.
 * @param {(cell: Row) => void} visit
 * @returns {Column}
 */
export function expertColumn(visit) {
  return {
    title: "Expert",
    show: (cell) => button(formatCell(cell), () => visit(cell), "link"),
    // A spreadsheet would read 5:4 as a time of day.
    csv: { Layer: ({ layer }) => layer, Expert: ({ expert }) => expert },
  };
}

/**
 * @param {Reading[]} readings
 * @param {Selection} selection
 * @param {(cell: Row) => void} visit
 */
function ranking(readings, { figure: { value: figure } }, visit) {
  const { name, field, format, meaning } = figure;
  const hint = `${name} is ${meaning}`;
  const rows = readings.map(({ row }) => row);
  const figures = isEffect(figure)
    ? [effectColumn(name, field, format, hint), intervalColumn(field), basisColumn()]
    : [column(name, field, format, hint)];
  const routed = column("Tokens", "routed", formatCount, "The tokens that chose the expert");
  return tableView(rows, measuredColumns(rows, [expertColumn(visit), ...figures, routed]), { pageSize: RANKED });
}

/**
 * @param {Selection} selection
 * @param {(cell: Row) => void} visit
 */
function rankings(selection, visit) {
  const { value: figure } = selection.figure;
  const [strongest, safest] = [selection.strongest(), selection.safest()];
  const title = (/** @type {string} */ ofEffect, /** @type {string} */ ofProxy) =>
    `The ${isEffect(figure) ? ofEffect : ofProxy}${selection.inLayer}, by ${figure.name}${selection.forPart}`;
  const unknown = selection.readings().length - strongest.length;
  return [
    panel("strongest", title("strongest", "largest"), ranking(strongest, selection, visit)),
    panel(
      "safest",
      title("safest to remove alone", "smallest"),
      figure.kind === "signed" &&
        caution(
          `An expert that moves the predictions far can have a negative ${figure.name} by chance, and then comes first here. `,
          "Check its KL before you remove it.",
        ),
      ranking(safest, selection, visit),
      unknown > 0 &&
        caution(`${counted(unknown, "expert")} without a figure cannot be ranked. Unknown is not harmless.`),
      isEffect(figure) &&
        selection.map.summary.scope === "token" &&
        note("Token scope understates an expert that acts through later tokens, or in a prompt."),
    ),
  ];
}

/**
 * @param {Selection} selection
 * @param {(cell: Row) => void} visit
 */
export function rankingsSection(selection, visit) {
  const { isCausal, inputs } = selection;
  return section(
    "rankings",
    isCausal ? "Strongest and safest" : "Largest and smallest",
    isCausal && note("Each interval is for one expert: among many without any effect, one in twenty still excludes 0."),
    live("div.halves", inputs, () => rankings(selection, visit)),
  );
}
