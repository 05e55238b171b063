// The tables of one `route-dump`, as `routes.rs` packs them.

/** @import { Row } from "#page/base/format.js" */
import { indices } from "#page/base/numbers.js";
import { unpack } from "#page/data/packed.js";

/**
 * @typedef {object} StoredRoutes
 * @property {string} probe
 * @property {number[]} layers
 * @property {number} experts
 * @property {number} top_k
 * @property {number} tokens The number of tokens that the load covers
 * @property {number[][]} load
 * @property {Row[]} passes
 * @property {string} chosen
 * @property {string} weights
 * @property {string} margins
 */

const EMPTY_SLOT = 0xffff;

/**
 * Reads a sign, three digits and a power of ten.
 * @param {number} code
 */
function decodeFigure(code) {
  if (code === EMPTY_SLOT) return null;
  const size = (code & 0x7fff) - 1;
  return size < 0 ? 0 : Number(`${code & 0x8000 ? "-" : ""}${100 + (size % 900)}e${Math.floor(size / 900) - 26}`);
}

/** A `token` is an index among those that are shown, and a `cell` an index on the grid of layers and experts. */
export class Dump {
  /** @param {StoredRoutes} stored */
  static async open(stored) {
    const decisions = stored.passes.reduce((sum, { tokens }) => sum + tokens.length, 0) * stored.layers.length;
    const read = async (/** @type {string} */ base64, /** @type {number} */ forEach) =>
      new Uint16Array(await unpack(base64, decisions * forEach * Uint16Array.BYTES_PER_ELEMENT));
    const { chosen, weights, margins, top_k: topK } = stored;
    return new Dump(stored, await Promise.all([read(chosen, topK), read(weights, topK), read(margins, 2)]));
  }

  /**
   * @param {StoredRoutes} stored
   * @param {Uint16Array[]} unpacked
   */
  constructor({ probe, layers, experts, top_k: topK, tokens, load, passes }, [chosen, weights, margins]) {
    this.probe = probe;
    this.layers = layers;
    this.experts = experts;
    this.topK = topK;
    this.total = tokens;
    this.load = load.flat();
    this.passes = passes;
    /** @type {(number | null)[]} */
    this.ids = passes.flatMap((pass) => pass.tokens);
    this.codes = { chosen, weights, margins };
  }

  /** @param {number} cell */
  cellName(cell) {
    return `${this.layers[Math.floor(cell / this.experts)]}:${cell % this.experts}`;
  }

  /**
   * Returns what each layer's router decided for a token.
   * @param {number} token
   */
  decisions(token) {
    const { chosen, weights, margins } = this.codes;
    return this.layers.map((layer, row) => {
      const at = token * this.layers.length + row;
      const slots = indices(this.topK).map((rank) => {
        const [expert, weight] = [chosen[at * this.topK + rank], decodeFigure(weights[at * this.topK + rank])];
        return expert === EMPTY_SLOT ? null : { expert, weight, cell: row * this.experts + expert };
      });
      return { layer, slots, topMargin: decodeFigure(margins[2 * at]), cutMargin: decodeFigure(margins[2 * at + 1]) };
    });
  }

  /**
   * Returns the tokens that chose an expert, in order, each with its weight.
   * @param {number} cell
   */
  tokensOf(cell) {
    const [row, expert] = [Math.floor(cell / this.experts), cell % this.experts];
    /** @type {Map<number, number>} */
    const weights = new Map();
    for (let token = 0; token < this.ids.length; token++) {
      const first = (token * this.layers.length + row) * this.topK;
      for (let slot = first; slot < first + this.topK; slot++) {
        if (this.codes.chosen[slot] !== expert) continue;
        // After a swap, an expert can hold two slots.
        weights.set(token, (weights.get(token) ?? 0) + (decodeFigure(this.codes.weights[slot]) ?? 0));
      }
    }
    return weights;
  }
}
