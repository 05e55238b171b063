// Puts a score's page together: its figures, its costliest tokens, and its text coloured by cost.

/** @import { Choice } from "#page/base/address.js" */
/** @import { Row } from "#page/base/format.js" */
/** @import { Report } from "#page/data/report.js" */
/** @import { Cost, StoredText, Stretch } from "#page/score/costs.js" */
import { derived, oneOf } from "#page/base/address.js";
import { caution, note, panel, section } from "#page/base/blocks.js";
import { button, chooser, live } from "#page/base/controls.js";
import { el, lines } from "#page/base/dom.js";
import { counted, formatCount, formatNumber, isMissing } from "#page/base/format.js";
import { COSTS, scoredTokens, tinting } from "#page/score/costs.js";
import { labelsSection, scoreTiles } from "#page/score/figures.js";
import { column, measuredColumns } from "#page/tables/columns.js";
import { sortedRows } from "#page/tables/sorting.js";
import { tableView } from "#page/tables/view.js";
import { Reader } from "#page/text/reader.js";
import { CONTEXT_TOKENS, chip, itemColumn, markedText } from "#page/text/tokens.js";

/** A costly token near the start of its answer is shown after this many characters of the prompt. */
const LEAD_CHARACTERS = 40;

const FIGURE_COLUMNS = [
  ...COSTS.map(({ name, field, format }) => column(name, field, format, "In nats")),
  column("NLL, untouched", "untouched_nll", formatNumber, "In nats"),
];

/**
 * @param {Stretch} stretch
 * @param {Report} report
 */
function passageTitle({ item, choice }, report) {
  if (!choice) return report.itemName(item);
  const facts = [
    choice.is_answer ? "right" : "wrong",
    choice.picked && "picked",
    choice.untouched_picked && "picked when untouched",
  ];
  return `${report.itemName(item)}, choice ${choice.choice} (${facts.filter(Boolean).join(", ")})`;
}

/**
 * @param {StoredText} text
 * @param {Report} report
 */
function passagesOf({ stretches, shown }, report) {
  let left = shown;
  return stretches.flatMap((stretch) => {
    const ids = stretch.ids.slice(0, left);
    left -= ids.length;
    const lead = el("span.lead", {}, lines(stretch.lead ?? `⟨${counted(stretch.position + 1, "token")}⟩`));
    return ids.length > 0 ? [{ title: passageTitle(stretch, report), ids, lead }] : [];
  });
}

/**
 * @param {Row} token
 * @param {Report} report
 */
function contextOf({ stretch, offset }, { vocabulary }) {
  const start = Math.max(0, offset - CONTEXT_TOKENS);
  const lead = start === 0 && stretch.begins_pass && !isMissing(stretch.lead) ? [...stretch.lead] : null;
  const before = [!lead || lead.length > LEAD_CHARACTERS ? "…" : "", ...(lead ?? []).slice(-LEAD_CHARACTERS)];
  return markedText(vocabulary, stretch.ids.slice(start, offset + 1), before.join(""));
}

/**
 * @param {Row[]} tokens
 * @param {Cost} cost
 * @param {Reader | null} reader
 * @param {Report} report
 */
function costliestPanel(tokens, { field, name }, reader, report) {
  const counting = tokens.filter(({ stretch }) => stretch.choice?.is_answer ?? true);
  const rows = sortedRows(counting, (token) => token[field], -1).slice(0, report.data.text.ranked);
  const positionView = (/** @type {Row} */ { index, position }) =>
    reader && index < reader.length ? button(position, () => reader.visit(index), "link") : position;
  const columns = measuredColumns(rows, [
    { title: "Text, with the token marked", show: (token) => contextOf(token, report) },
    ...FIGURE_COLUMNS,
    itemColumn(report),
    { ...column("Position", "position"), hint: "The position that predicts the token", show: positionView },
  ]);
  const title = `The ${formatCount(rows.length)} costliest of all ${counted(report.summary.tokens, "scored token")}, by ${name}`;
  return panel("costliest", title, tableView(rows, columns, { pageSize: 10 }));
}

/**
 * @param {Row[]} tokens
 * @param {Choice<Cost>} cost
 * @param {Reader} reader
 * @param {Report} report
 */
function textSection(tokens, cost, reader, report) {
  const tints = derived([cost], () => tinting(tokens.map((token) => token[cost.value.field])));
  reader.paintWith([cost], (span, index) => {
    span.style.background = tints().tintOf(tokens[index][cost.value.field]);
  });
  const legend = () => [`${cost.value.name}, in nats`, tints().legend];
  const readout = () => {
    const token = tokens[reader.token.value];
    const figures = measuredColumns([token], FIGURE_COLUMNS).map(({ title, show }) => [
      `. ${title} `,
      el("b", {}, show(token)),
    ]);
    return [chip(report.vocabulary, token.id), ` after position ${token.position} of item ${token.item}`, figures, "."];
  };
  const { shown, total } = report.data.text;
  return section(
    "text",
    "The text",
    live("p.note", [cost], () => `Each token is coloured by ${cost.value.meaning}. Grey text was not scored.`),
    shown < total &&
      caution(`The text and its search have the first ${formatCount(shown)} of ${counted(total, "token")}. `, [
        el("code", {}, "kengine report DIR --tokens N"),
        " shows more.",
      ]),
    live("div.legend", [cost], legend),
    reader.element,
    live("p.readout", [reader.token], readout),
  );
}

/** @param {Report} report */
async function tokenSections(report) {
  /** @type {StoredText} */
  const text = report.data.text;
  if (text.total === 0) return null;
  const tokens = await scoredTokens(text);
  const costs = COSTS.filter(({ field }) => !isMissing(tokens[0][field]));
  const cost = oneOf("cost", costs, ({ field }) => field);
  const reader = text.shown > 0 ? new Reader("", passagesOf(text, report), report.vocabulary) : null;
  const list = chooser("Cost", cost, costs, ({ name }) => name);
  const costliest = live("div", [cost], () => costliestPanel(tokens, cost.value, reader, report));
  return el(
    "div.under-controls",
    {},
    list && el("div.controls.sticky", {}, list),
    section("costliest", "The costliest tokens", costliest),
    reader && textSection(tokens, cost, reader, report),
  );
}

/** @param {Report} report */
export async function scoreSections(report) {
  const { against } = report.data;
  const other = against !== null && note(`The untouched model here is ${against}.`);
  return [
    section("score", "Score", scoreTiles(report.summary), other),
    await tokenSections(report),
    labelsSection(report),
  ];
}
