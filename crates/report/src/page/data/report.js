// What kengine gathered from the run folder. `Data` in `lib.rs` writes it.

/** @import { Row } from "#page/base/format.js" */
/** @import { StoredTable } from "#page/data/table.js" */
/** @import { Context } from "#page/data/vocabulary.js" */
import { formatName, isMissing } from "#page/base/format.js";
import { Table } from "#page/data/table.js";
import { Vocabulary } from "#page/data/vocabulary.js";

/**
 * The modules that read the last three fields give them their types.
 * @typedef {object} Data
 * @property {string} job
 * @property {string | null} against The model that a score compared with
 * @property {Row} summary
 * @property {StoredTable[]} tables
 * @property {Record<string, string | number[]>} pieces
 * @property {Record<string, Context>} contexts Keyed by "ITEM:POSITION"
 * @property {any[]} routes
 * @property {any} map
 * @property {any} text
 */

export class Report {
  /** @param {Data} data */
  constructor(data) {
    this.data = data;
    this.summary = data.summary;
    this.tables = data.tables.map((stored) => new Table(stored));
    this.vocabulary = new Vocabulary(data.pieces);
    const items = (this.find("items") ?? this.find("prompts"))?.rows() ?? [];
    this.itemIds = new Map(items.map(({ item, id }) => [item, id]));
  }

  /**
   * Returns one of the job's own tables, if the job wrote it.
   * @param {string} name
   */
  find(name) {
    return this.tables.find((table) => table.probe === null && table.name === name);
  }

  /**
   * Returns a table that the job always writes.
   * @param {string} name
   */
  table(name) {
    const table = this.find(name);
    if (!table) throw new Error(`the table ${name} is missing`);
    return table;
  }

  /**
   * Returns an item's id, unless that is only its number.
   * @param {number} item
   */
  ownId(item, id = this.itemIds.get(item)) {
    return isMissing(id) || formatName(id) === String(item) ? null : formatName(id);
  }

  /** @param {number} item */
  itemName(item, id = this.itemIds.get(item)) {
    const ownId = this.ownId(item, id);
    return ownId === null ? `Item ${item}` : `Item ${item} (${ownId})`;
  }

  /**
   * @param {Row} place
   * @returns {Context | undefined}
   */
  contextAt({ item, position }) {
    return this.data.contexts[`${item}:${position}`];
  }
}
