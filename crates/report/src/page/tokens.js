// Shows token ids as text.

class Vocabulary {
  /**
   * @param {Record<string, string | number[]>} pieces A token's text, or its bytes if it is part of a character
   * @param {Record<string, {start: number, tokens: number[]}>} contexts By "ITEM:POSITION"
   */
  constructor(pieces, contexts) {
    this.pieces = new Map(Object.entries(pieces).map(([id, piece]) => [Number(id), piece]));
    this.contexts = new Map(Object.entries(contexts));
  }

  /** The text of a token on its own. @param {number | null} id Null if the routes do not name it */
  text(id) {
    const piece = this.pieces.get(id) ?? `⟨${id ?? "?"}⟩`;
    if (typeof piece === "string") return piece;
    return piece.map((byte) => `⟨0x${byte.toString(16).toUpperCase().padStart(2, "0")}⟩`).join("");
  }

  /** The text of each token in a row. A split character goes to the token that ends it. @param {number[]} ids */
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

  /**
   * One token in a frame, which shows its spaces.
   * @param {number | null} id
   * @returns {Content}
   */
  chip(id) {
    if (isMissing(id)) return NOT_MEASURED;
    return el("span.chip", { title: `token ${id}` }, this.text(id).replaceAll(" ", "␣"));
  }

  /**
   * The text up to a position, with the token there marked, and the token after it.
   * @param {{item: number, position: number}} place
   * @returns {{element: HTMLElement, next: number | null}}
   */
  context({ item, position }) {
    const context = this.contexts.get(`${item}:${position}`);
    if (!context) return { element: el("span.muted", {}, "text not included"), next: null };
    const at = position - context.start;
    const texts = this.texts(context.tokens.slice(0, at + 1));
    const marked = el("mark", { title: `token ${context.tokens[at]}` }, texts[at]);
    const element = el("span.context", {}, context.start > 0 && "…", texts.slice(0, at).join(""), marked);
    return { element, next: context.tokens[at + 1] ?? null };
  }
}
