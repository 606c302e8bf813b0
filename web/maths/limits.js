// Between a node's limit and a point on the curve of size against error. The points come from the
// same code that resizes, so a limit made from one gives just that point.

/** @typedef {{bytes: number, error: number, rank?: number, effect_error?: number}} Point */
/** @typedef {{limit: string, value: number, max_rank: number, dtype?: string}} Limit */
/** @typedef {{size_curve: Point[], rank_curve: Point[]}} Curves */

/** @type {(point: Point) => Limit} */
export function limitAt({ bytes, rank }) {
  return { limit: rank ? "rank" : "size_mb", value: rank ?? bytes / 1e6, max_rank: 0 };
}

/**
 * The point that a limit gives, or the nearest one within it; undefined if the curves cannot tell.
 * @type {(curves: Curves, limit: Limit) => {point: Point, exact: boolean} | undefined}
 */
export function pointAt({ size_curve, rank_curve }, { limit, value, max_rank }) {
  const point = {
    rank: rank_curve.findLast(({ rank = 0 }) => rank <= value),
    size_mb: size_curve.findLast(({ bytes }) => bytes / 1e6 <= value),
    max_error: size_curve.find(({ error }) => error <= value),
    max_effect_error: size_curve.find(({ effect_error = Infinity }) => effect_error <= value),
  }[limit];
  // A calibrated curve is of the least effect error, so `max_error` gives no point of it.
  if (!point || max_rank || (limit === "max_error" && "effect_error" in point)) return undefined;
  return { point, exact: !limit.startsWith("max_") && limitAt(point).value === value };
}
