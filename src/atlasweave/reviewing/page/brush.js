// Strokes. One is a set of pixels in a slice, and what each label value turns into there.

/**
 * The brush adds a structure to a voxel, and the eraser takes all visible ones away. Hidden
 * structures are never changed. Structures share a voxel only where a label value stands for that.
 */
export function valueChanges(members, hidden, structure) {
  const key = (ids) => [...new Set(ids)].sort().join();
  const valueOf = new Map([...members].map(([value, ids]) => [key(ids), value]));
  const changes = {};
  for (const [value, ids] of members) {
    const kept = ids.filter((id) => hidden.has(id) && id !== structure);
    const choices = structure ? [[...ids, structure], [...kept, structure]] : [kept];
    const found = choices.map((choice) => valueOf.get(key(choice))).find((each) => each !== undefined);
    // A structure that always lies within another has no value of its own alone.
    const next = found ?? (structure && !kept.length ? structure : value);
    if (next !== value) changes[value] = next;
  }
  return changes;
}

/** The pixels whose centres lie within a radius of a line, and those that it passes through. */
export function* pixelsNear(from, to, radiusMm, { columns, rows, dx, dy }) {
  const [lineX, lineY] = [(to.x - from.x) * dx, (to.y - from.y) * dy];
  const span = (a, b, step, size) => [
    Math.max(Math.floor(Math.min(a, b) - radiusMm / step), 0),
    Math.min(Math.floor(Math.max(a, b) + radiusMm / step), size - 1),
  ];
  const [left, right] = span(from.x, to.x, dx, columns);
  const [top, bottom] = span(from.y, to.y, dy, rows);
  for (let row = top; row <= bottom; row++) {
    for (let column = left; column <= right; column++) {
      const [x, y] = [(column + 0.5 - from.x) * dx, (row + 0.5 - from.y) * dy];
      const along = Math.min(Math.max((x * lineX + y * lineY) / (lineX ** 2 + lineY ** 2 || 1), 0), 1);
      const [offX, offY] = [Math.abs(x - along * lineX), Math.abs(y - along * lineY)];
      if (Math.hypot(offX, offY) <= radiusMm || (offX <= dx / 2 && offY <= dy / 2)) {
        yield row * columns + column;
      }
    }
  }
}

/** Pixels as [first, count] pairs. */
export function runsOf(pixels) {
  const runs = [];
  for (const pixel of Uint32Array.from(pixels).sort()) {
    const last = runs.at(-1);
    if (last && last[0] + last[1] === pixel) last[1]++;
    else runs.push([pixel, 1]);
  }
  return runs;
}

/** A copy of a slice of labels, with strokes on it. */
export function painted(labels, strokes) {
  if (!strokes.length) return labels;
  const copy = Float64Array.from(labels);
  for (const { runs, changes } of strokes) {
    for (const [first, count] of runs) {
      for (let pixel = first; pixel < first + count; pixel++) copy[pixel] = changes[copy[pixel]] ?? copy[pixel];
    }
  }
  return copy;
}
