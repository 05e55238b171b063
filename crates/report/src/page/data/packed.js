// Reads the tables of numbers that `packed.rs` compresses.

/** @import { Row } from "#page/base/format.js" */
import { partitionPoint } from "#page/base/numbers.js";

/** @typedef {{rows: number, is_wide: boolean, columns: [name: string, base64: string][]}} StoredPacked */

/** The least f32 stands for null. */
const NULL = -3.4028234663852886e38;
const NARROW_DIGITS = 7;

/**
 * @param {string} base64 Gzipped bytes
 * @param {number} length The number of bytes that they must give
 */
export async function unpack(base64, length) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Response(bytes).body?.pipeThrough(new DecompressionStream("gzip"));
  const plain = await new Response(stream).arrayBuffer();
  if (plain.byteLength !== length) throw new Error(`a table has ${plain.byteLength} bytes, not ${length}`);
  return plain;
}

export class Packed {
  /** @param {StoredPacked} stored */
  static async open({ rows, is_wide: isWide, columns }) {
    const Floats = isWide ? Float64Array : Float32Array;
    const opened = new Map();
    for (const [name, base64] of columns) {
      opened.set(name, new Floats(await unpack(base64, rows * Floats.BYTES_PER_ELEMENT)));
    }
    return new Packed(rows, opened);
  }

  /**
   * @param {number} length
   * @param {Map<string, Float32Array | Float64Array>} columns
   */
  constructor(length, columns) {
    this.length = length;
    this.columns = columns;
  }

  /**
   * Returns a column that has no nulls.
   * @param {string} name
   */
  column(name) {
    const column = this.columns.get(name);
    if (!column) throw new Error(`a table lacks the column ${name}`);
    return column;
  }

  /** @param {number} index */
  row(index) {
    /** @type {Row} */
    const row = {};
    for (const [name, column] of this.columns) {
      const value = column[index];
      // Written in full, an f32 would show digits that the run never had.
      const isExact = column instanceof Float64Array || Number.isInteger(value);
      row[name] = value === NULL ? null : isExact ? value : Number(value.toPrecision(NARROW_DIGITS));
    }
    return row;
  }

  /**
   * Yields the indices of the rows with this value in a column, which must be in ascending order.
   * @param {string} name
   * @param {number} value
   */
  *indicesWith(name, value) {
    const column = this.column(name);
    for (let index = partitionPoint(this.length, (at) => column[at] < value); column[index] === value; index++) {
      yield index;
    }
  }
}
