// Arithmetic on indices and sorted lists.

/**
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
export function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

/** @param {number} count */
export function indices(count) {
  return Array.from({ length: count }, (_, index) => index);
}

/** @param {Iterable<number>} values */
export function distinctAscending(values) {
  return [...new Set(values)].sort((a, b) => a - b);
}

/**
 * @param {Float64Array} sorted
 * @param {number} share
 */
export function quantile(sorted, share) {
  const at = share * (sorted.length - 1);
  return sorted[Math.floor(at)] + (at % 1) * (sorted[Math.ceil(at)] - sorted[Math.floor(at)]);
}

/**
 * Returns the first index at which `isBefore` is false. It must be true for all earlier indices, and for no later one.
 * @param {number} count
 * @param {(index: number) => boolean} isBefore
 */
export function partitionPoint(count, isBefore) {
  let [low, high] = [0, count];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (isBefore(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

/**
 * Returns the index at which each list would start, if all were joined.
 * @param {{length: number}[]} lists
 */
export function startsOf(lists) {
  let end = 0;
  return lists.map(({ length }) => {
    end += length;
    return end - length;
  });
}
