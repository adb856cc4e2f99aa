// Slices from the server, with the latest ones kept.

import { fetched } from "./server.js";

const KEPT = 160;
const TYPES = {
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  int16: Int16Array,
  float32: Float32Array,
  float64: Float64Array,
};
const kept = new Map();

/** A promise of one slice's values, row by row. */
export function slice(query) {
  const key = JSON.stringify(query);
  const values = kept.get(key) ?? download(query);
  kept.delete(key);
  kept.set(key, values);
  if (kept.size > KEPT) kept.delete(kept.keys().next().value);
  values.catch(() => kept.delete(key));
  return values;
}

async function download(query) {
  const response = await fetched("slice", query);
  return new TYPES[response.headers.get("X-Value-Type")](await response.arrayBuffer());
}
