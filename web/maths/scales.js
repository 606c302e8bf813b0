// Numbers to pixels and to text.

/** @typedef {((value: number) => number) & {invert: (pixel: number) => number}} Scale */
/** @typedef {[number, number]} Span */

/** @type {(domain: Span, range: Span, log?: boolean) => Scale} */
export function scale(domain, [start, end], log = false) {
  const [low, high] = log ? domain.map(Math.log10) : domain;
  const slope = (end - start) / (high - low || 1);
  /** @param {number} value */
  const place = (value) => start + ((log ? Math.log10(value) : value) - low) * slope;
  /** @param {number} pixel */
  place.invert = (pixel) => {
    const value = low + (pixel - start) / slope;
    return log ? 10 ** value : value;
  };
  return place;
}

/**
 * At most `count` + 1 round values in the domain, at least `least` apart.
 * @type {(domain: Span, count: number, least?: number) => number[]}
 */
export function linearTicks([low, high], count, least = 0) {
  const rough = Math.max((high - low) / count, least) || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, i) => Number(((first + i) * step).toPrecision(12)));
}

/** @type {(domain: Span, count: number) => number[]} */
export function logTicks([low, high], count) {
  const decades = linearTicks([Math.log10(low), Math.log10(high)], count, 1);
  if (decades.length > 1) return decades.map((power) => Number(`1e${power}`));
  const power = Math.floor(Math.log10(low));
  return [1, 2, 5, 10, 20, 50]
    .map((digit) => Number(`${digit}e${power}`))
    .filter((value) => value >= low && value <= high);
}

/** @type {(value: number, low: number, high: number) => number} */
export const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

/**
 * The item of least cost, or undefined if none has a finite one.
 * @template T
 * @param {T[]} items
 * @param {(item: T) => number} cost
 */
export function least(items, cost) {
  let [best, lowest] = [/** @type {T | undefined} */ (undefined), Infinity];
  for (const item of items) {
    const value = cost(item);
    if (value < lowest) [best, lowest] = [item, value];
  }
  return best;
}

/** @param {number} value */
export function figure(value) {
  const short = Number(value.toPrecision(3));
  return short !== 0 && Math.abs(short) < 1e-3 ? short.toExponential() : String(short);
}

/** @param {number} share */
export const percent = (share) => `${(100 * share).toFixed(1).replace("-0.0", "0.0")}%`;

/** @param {number} share */
export const roundPercent = (share) => `${figure(100 * share)}%`;

/** @param {number} bytes */
export const megabytes = (bytes) => `${(bytes / 1e6).toFixed(2)} MB`;
