// Writes a whole table as CSV, Markdown or LaTeX, so that the user's text stays text in each.

/** @import { Content } from "#page/base/dom.js" */
/** @import { Value } from "#page/base/format.js" */
/** @import { Column } from "#page/tables/columns.js" */
import { textOf } from "#page/base/dom.js";
import { formatName, isMissing } from "#page/base/format.js";
import { csvFormatRows } from "#page/vendor/library.js";

/**
 * @typedef {object} Format
 * @property {string} name
 * @property {string} extension
 * @property {<R>(rows: R[], columns: (Column<R> & {isNumeric: boolean})[]) => string} write
 */

const LATEX_SIGNS = new Map([
  ...[..."#$%&_{}"].map((sign) => /** @type {const} */ ([sign, `\\${sign}`])),
  ["\\", "\\textbackslash{}"],
  ["^", "\\textasciicircum{}"],
  ["~", "\\textasciitilde{}"],
  ["<", "\\textless{}"],
  [">", "\\textgreater{}"],
  ["|", "\\textbar{}"],
  ["`", "\\textasciigrave{}"],
  // After the `\\` that ends a row, LaTeX would read either of these as its option.
  ["[", "{[}"],
  ["*", "{*}"],
  ["≈", "$\\approx$"],
  ["Δ", "$\\Delta$"],
  ["–", "--"],
  ["…", "\\ldots{}"],
  ["␣", "\\textvisiblespace{}"],
  ["↵", "$\\hookleftarrow$"],
  ["⇥", "$\\rightarrow$"],
  ["⟨", "$\\langle$"],
  ["⟩", "$\\rangle$"],
]);

/**
 * Returns the text of a table's cell. A copy has no colours, so a marked token is put in square brackets.
 * @param {Content} content
 */
function copiedText(content) {
  for (const mark of content instanceof Element ? content.querySelectorAll("mark") : []) {
    mark.before("[");
    mark.after("]");
  }
  return textOf(content);
}

/**
 * As in kengine's own CSV, an apostrophe goes before text that a spreadsheet would run as a formula.
 * @param {Value} value
 */
function csvField(value) {
  if (isMissing(value)) return "";
  const isFormula = typeof value === "string" && /^[=+\-@\t\r]/.test(value) && Number.isNaN(Number(value));
  return isFormula ? `'${value}` : formatName(value);
}

/** @type {Format["write"]} */
function csv(rows, columns) {
  const fields = columns.flatMap(({ title, show, value, csv }) =>
    Object.entries(csv ?? { [title]: value ?? ((row) => copiedText(show(row))) }),
  );
  const body = rows.map((row) => fields.map(([, read]) => csvField(read(row))));
  return `${csvFormatRows([fields.map(([title]) => csvField(title)), ...body])}\n`;
}

/**
 * Returns the titles and then the rows, as the page shows them.
 * @template R
 * @param {R[]} rows
 * @param {Column<R>[]} columns
 */
function shownText(rows, columns) {
  const body = rows.map((row) => columns.map(({ show }) => copiedText(show(row))));
  return [columns.map(({ title }) => textOf(title)), ...body];
}

/** @type {Format["write"]} */
function markdown(rows, columns) {
  const escaped = (/** @type {string} */ text) => text.replace(/[\\`*_[\]<>|&~$]/g, "\\$&");
  const [titles, ...body] = shownText(rows, columns).map((cells) => cells.map(escaped));
  const rule = columns.map(({ isNumeric }) => (isNumeric ? "--:" : ":--"));
  return [titles, rule, ...body].map((cells) => `| ${cells.join(" | ")} |\n`).join("");
}

/** @type {Format["write"]} */
function latex(rows, columns) {
  // Two hyphens in a row would be set as a dash.
  const escaped = (/** @type {string} */ text) =>
    text.replace(/./gu, (sign, at) => (text.startsWith("--", at) ? "-{}" : (LATEX_SIGNS.get(sign) ?? sign)));
  const [titles, ...body] = shownText(rows, columns).map((cells) => `${cells.map(escaped).join(" & ")} \\\\`);
  const alignment = columns.map(({ isNumeric }) => (isNumeric ? "r" : "l")).join("");
  const lines = [`\\begin{tabular}{${alignment}}`, "\\hline", titles, "\\hline", ...body, "\\hline", "\\end{tabular}"];
  return `${lines.join("\n")}\n`;
}

/** @type {Format[]} */
export const COPY_FORMATS = [
  { name: "CSV", extension: "csv", write: csv },
  { name: "Markdown", extension: "md", write: markdown },
  { name: "LaTeX", extension: "tex", write: latex },
];
