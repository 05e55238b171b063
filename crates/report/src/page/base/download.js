// Hands the reader a file.

const NAME_CHARACTERS = 80;

/** The browser reads the file after the click, so its address must stay valid for a while. */
const KEEP_MS = 60_000;

/**
 * @param {Blob} file
 * @param {string} title Gives the file its name
 * @param {string} extension
 */
export function download(file, title, extension) {
  const words = title.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? ["kengine"];
  const link = document.createElement("a");
  link.href = URL.createObjectURL(file);
  link.download = `${words.join("-").slice(0, NAME_CHARACTERS)}.${extension}`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), KEEP_MS);
}
