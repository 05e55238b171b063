// A table of the run folder, or its first rows.

/** @import { Row, Value } from "#page/base/format.js" */
import { indices } from "#page/base/numbers.js";

/** @typedef {{name: string, probe: string | null, rows: number, columns: string[], values: Value[][]}} StoredTable */

export class Table {
  /** @param {StoredTable} stored */
  constructor({ name, probe, rows, columns, values }) {
    this.name = name;
    this.probe = probe;
    this.columns = columns;
    this.values = values;
    /** The number of rows in the run folder. */
    this.total = rows;
    /** The number of rows on the page. */
    this.length = values.reduce((least, column) => Math.min(least, column.length), rows);
    this.isCut = this.length < rows;
  }

  /**
   * This suits only the job's own tables, since a probe may give a column a name such as `__proto__`.
   * @returns {Row[]}
   */
  rows() {
    return indices(this.length).map((index) => {
      /** @type {Row} */
      const row = {};
      for (const [column, name] of this.columns.entries()) row[name] = this.values[column][index];
      return row;
    });
  }
}
