// Turns token ids into text.

/**
 * The tokens up to and including a position, and the one after it.
 * @typedef {{start: number, tokens: number[]}} Context
 */

export class Vocabulary {
  /**
   * @param {Record<string, string | number[]>} pieces Each token's text, or its bytes if it is part of a character
   */
  constructor(pieces) {
    /** @type {Map<number | null, string | number[]>} */
    this.pieces = new Map(Object.entries(pieces).map(([id, piece]) => [Number(id), piece]));
  }

  /**
   * Returns the text of a token on its own.
   * @param {number | null} id The routes do not name a token that lost all its experts
   */
  text(id) {
    const piece = this.pieces.get(id) ?? `⟨${id ?? "?"}⟩`;
    if (typeof piece === "string") return piece;
    return piece.map((byte) => `⟨0x${byte.toString(16).toUpperCase().padStart(2, "0")}⟩`).join("");
  }

  /**
   * Returns the text of a token on its own, with its spaces made visible.
   * @param {number | null} id
   */
  name(id) {
    return this.text(id).replaceAll(" ", "␣");
  }

  /**
   * Returns the text of each token in a row. A split character goes to the token that ends it.
   * @param {(number | null)[]} ids
   */
  texts(ids) {
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    return ids.map((id, index) => {
      const piece = this.pieces.get(id);
      if (!Array.isArray(piece)) return this.text(id);
      const continues = Array.isArray(this.pieces.get(ids[index + 1]));
      const text = decoder.decode(Uint8Array.from(piece), { stream: continues });
      return text.includes("\uFFFD") ? this.text(id) : text;
    });
  }
}
