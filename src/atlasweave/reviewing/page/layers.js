// From a slice's values to something that a canvas can draw.

const OPAQUE = 0xff000000;

function picture(target, { columns, rows }, paint) {
  if (target.width !== columns || target.height !== rows) [target.width, target.height] = [columns, rows];
  const image = new ImageData(columns, rows);
  paint(new Uint32Array(image.data.buffer));
  target.getContext("2d").putImageData(image, 0, 0);
  return target;
}

const packed = (red, green, blue, alpha) => (alpha << 24) | (blue << 16) | (green << 8) | red;

export function greys(target, size, values, [low, high]) {
  const gain = 255 / (high - low);
  return picture(target, size, (pixels) => {
    for (let n = 0; n < values.length; n++) {
      const grey = (values[n] - low) * gain;
      pixels[n] = OPAQUE | ((grey > 255 ? 255 : grey > 0 ? grey | 0 : 0) * 0x010101);
    }
  });
}

// From clear violet to yellow: it rises in lightness, so it reads without colour vision too.
const HEAT = Uint32Array.from({ length: 256 }, (_, n) => {
  const share = n / 255;
  return packed(120 + 135 * share, 40 + 200 * share, 200 - 168 * share, 230 * Math.min(2 * share, 1));
});

export function heat(target, size, values) {
  return picture(target, size, (pixels) => {
    for (let n = 0; n < values.length; n++) pixels[n] = HEAT[values[n]];
  });
}

/** `visible` gives the structures to show for each label value. */
export function fills(target, size, labels, visible) {
  return picture(target, size, (pixels) => {
    let [value, colour] = [0, 0];
    for (let n = 0; n < labels.length; n++) {
      if (labels[n] !== value) {
        value = labels[n];
        const structure = visible.get(value)?.at(-1);
        colour = structure ? packed(...structure.colour, 100) : 0;
      }
      pixels[n] = colour;
    }
  });
}

/** For each structure, the pixel sides that bound it, as a flat list of column, row and side. */
export function edges({ columns, rows }, labels, visible) {
  const found = new Map();
  const add = (value, other, column, row, side) => {
    for (const structure of visible.get(value) ?? []) {
      if (visible.get(other)?.includes(structure)) continue;
      if (!found.has(structure)) found.set(structure, []);
      found.get(structure).push(column, row, side);
    }
  };
  for (let row = 0, n = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++, n++) {
      const value = labels[n];
      if (value === 0) continue;
      const left = column ? labels[n - 1] : 0;
      const right = column < columns - 1 ? labels[n + 1] : 0;
      const above = row ? labels[n - columns] : 0;
      const below = row < rows - 1 ? labels[n + columns] : 0;
      if (left !== value) add(value, left, column, row, 0);
      if (right !== value) add(value, right, column, row, 1);
      if (above !== value) add(value, above, column, row, 2);
      if (below !== value) add(value, below, column, row, 3);
    }
  }
  return found;
}

/** Each line lies inside its own structure, so that a shared border shows both colours. */
export function drawEdges(context, sides, { left, top, width, height }, thickness) {
  context.beginPath();
  for (let n = 0; n < sides.length; n += 3) {
    const side = sides[n + 2];
    const [x, y] = [Math.round(left + sides[n] * width), Math.round(top + sides[n + 1] * height)];
    const [w, h] = [Math.round(left + (sides[n] + 1) * width) - x, Math.round(top + (sides[n + 1] + 1) * height) - y];
    if (side < 2) context.rect(side ? x + w - thickness : x, y, thickness, h);
    else context.rect(x, side === 3 ? y + h - thickness : y, w, thickness);
  }
  context.fill();
}
