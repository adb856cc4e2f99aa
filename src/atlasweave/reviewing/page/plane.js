// One of the three planes: its slice, its view, and the mouse on it.

import { painted, pixelsNear, runsOf } from "./brush.js";
import { clamp, element } from "./dom.js";
import { drawEdges, edges, fills, greys, heat } from "./layers.js";
import { slice } from "./slices.js";

const SIDES = ["left", "right", "top", "bottom"];
const WHEEL_STEP = 40;

export class Plane {
  /** The slice on the screen: its index, frame and layers. */
  shown = null;
  #made = new Map();
  #buffers = { greys: new OffscreenCanvas(1, 1), heat: new OffscreenCanvas(1, 1), fills: new OffscreenCanvas(1, 1) };
  #isLoading = false;
  #isStale = false;
  #isDrawDue = false;
  #pointer = null;
  #dragging = null;
  #stroke = null;
  #wheel = 0;

  constructor(viewer, axis) {
    Object.assign(this, { viewer, axis });
    [this.rowAxis, this.columnAxis] = [0, 1, 2].filter((other) => other !== axis);
    this.canvas = element("canvas");
    this.title = element("button", { className: "title", title: "Make this the large plane" });
    this.slider = element("input", { type: "range", min: 0, ariaLabel: "Slice" });
    this.letters = SIDES.map((side) => element("span", { className: `letter ${side}` }));
    this.cross = element("i", { className: "cross" });
    this.ring = element("i", { className: "ring", hidden: true });
    this.box = element("div", { className: "plane" }, this.canvas, this.cross, this.ring);
    this.box.append(this.title, ...this.letters, this.slider);

    this.title.onclick = () => viewer.enlarge(axis);
    this.slider.oninput = () => viewer.moveTo(viewer.cursor.with(axis, this.slider.valueAsNumber));
    this.canvas.oncontextmenu = (event) => event.preventDefault();
    this.canvas.onpointerdown = (event) => this.#press(event);
    this.canvas.onpointermove = (event) => this.#hover(this.#pixelAt(event));
    this.canvas.onpointerleave = () => this.#hover(null);
    this.canvas.addEventListener("wheel", (event) => this.#turn(event), { passive: false });
    new ResizeObserver(() => this.#draw()).observe(this.box);
  }

  get isPointedAt() {
    return this.#pointer !== null;
  }

  reset() {
    const { shape, spacing_mm: spacing, letters } = this.viewer.scan;
    const { rowAxis, columnAxis } = this;
    this.size = { rows: shape[rowAxis], columns: shape[columnAxis], dy: spacing[rowAxis], dx: spacing[columnAxis] };
    this.#dragging?.abort();
    this.shown = this.#stroke = null;
    this.slider.max = shape[this.axis] - 1;
    this.letters.forEach((letter, n) => (letter.textContent = letters?.[this.axis][n] ?? ""));
  }

  /** Fit a box of voxels, given as the first and the end along each axis. */
  fit(box) {
    const [[top, bottom], [left, right]] = [box[this.rowAxis], box[this.columnAxis]];
    this.view = { x: (left + right) / 2, y: (top + bottom) / 2, columns: right - left, rows: bottom - top, zoom: 1 };
    this.redraw();
  }

  /** Zoom, with a point of the slice staying where it is. */
  zoom(factor, { x, y } = this.#pointer ?? this.#cursorPoint) {
    const { view } = this;
    const zoom = clamp(view.zoom * factor, 0.2, 40);
    const share = view.zoom / zoom;
    Object.assign(view, { zoom, x: x + (view.x - x) * share, y: y + (view.y - y) * share });
    this.redraw();
  }

  /** Show the slice at the cursor. Quick scrolling skips those that would arrive too late. */
  async load() {
    this.#isStale = true;
    if (this.#isLoading) return;
    this.#isLoading = true;
    try {
      while (this.#isStale) {
        this.#isStale = false;
        await this.#fetch();
      }
    } catch (error) {
      this.viewer.onError(error);
    } finally {
      this.#isLoading = false;
    }
  }

  endDrag() {
    this.#dragging?.abort();
    if (this.#stroke) this.viewer.finish(this.#stroke);
    this.#stroke = null;
  }

  redraw() {
    if (this.#isDrawDue) return;
    this.#isDrawDue = true;
    requestAnimationFrame(() => this.#draw());
  }

  /** The cursor and the brush's ring lie over the canvas, so moving them draws no slice again. */
  placeMarks() {
    if (!this.shown) return;
    const { left, top, width, height } = this.#placement;
    const css = (length) => `${length / devicePixelRatio}px`;
    const place = (mark, { x, y }) => (mark.style.transform = `translate(${css(left + x * width)}, ${css(top + y * height)})`);
    place(this.cross, this.#cursorPoint);
    this.ring.hidden = !this.#pointer || this.viewer.tool === "cursor";
    if (this.ring.hidden) return;
    place(this.ring, this.#pointer);
    this.ring.style.width = css((this.viewer.brushMm / this.size.dx) * width);
  }

  async #fetch() {
    const { viewer, axis } = this;
    const { scan, frame, revision } = viewer;
    const index = viewer.cursor[axis];
    const layersAt = (at) => viewer.layerQueries().map((query) => query && slice({ ...query, axis, index: at }));
    const [image, labels, uncertainty] = await Promise.all(layersAt(index));
    if (viewer.scan.name !== scan.name || viewer.scan.image !== scan.image) return;
    const step = index - (this.shown?.index ?? index);
    this.shown = { index, frame, revision, image, labels, uncertainty };
    viewer.onShown();
    this.#draw();
    // Once this slice is painted, fetch the one that the same step leads to.
    const ahead = clamp(index + (step || 1), 0, scan.shape[axis] - 1);
    requestAnimationFrame(() => setTimeout(() => viewer.scan === scan && layersAt(ahead)));
  }

  get #cursorPoint() {
    return { x: this.viewer.cursor[this.columnAxis] + 0.5, y: this.viewer.cursor[this.rowAxis] + 0.5 };
  }

  /** Where the slice's first pixel lies on the canvas, and how large a pixel is. */
  get #placement() {
    const { canvas, view, size } = this;
    const perMm = view.zoom * Math.min(canvas.width / (view.columns * size.dx), canvas.height / (view.rows * size.dy));
    const [width, height] = [perMm * size.dx, perMm * size.dy];
    return { left: canvas.width / 2 - view.x * width, top: canvas.height / 2 - view.y * height, width, height };
  }

  /** The last result of a step, unless one of its inputs has changed. */
  #remembered(step, inputs, make) {
    const last = this.#made.get(step);
    if (last?.inputs.length === inputs.length && last.inputs.every((input, n) => input === inputs[n])) return last.result;
    const result = make();
    this.#made.set(step, { inputs, result });
    return result;
  }

  /** The labels on the screen, with the strokes that they do not hold yet. */
  get #labels() {
    const { index, frame, labels, revision } = this.shown;
    const strokes = [...this.viewer.strokesAfter(revision), this.#stroke].filter(
      (stroke) => stroke?.axis === this.axis && stroke.index === index && stroke.frame === frame,
    );
    return this.#remembered("labels", [labels, ...strokes], () => painted(labels, strokes));
  }

  #draw() {
    this.#isDrawDue = false;
    const { canvas, viewer, shown, size } = this;
    if (!shown) return;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((n) => Math.round(n * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) [canvas.width, canvas.height] = [width, height];
    const context = canvas.getContext("2d", { alpha: false });
    const at = this.#placement;
    const layer = (step, paint, ...inputs) => {
      const picture = this.#remembered(step, inputs, () => paint(this.#buffers[step], size, ...inputs));
      context.imageSmoothingEnabled = step !== "fills";
      context.drawImage(picture, at.left, at.top, size.columns * at.width, size.rows * at.height);
    };
    context.clearRect(0, 0, width, height);
    layer("greys", greys, shown.image, viewer.window);
    if (shown.uncertainty) layer("heat", heat, shown.uncertainty);
    if (viewer.style !== "off") {
      const [labels, visible] = [this.#labels, viewer.visible];
      if (viewer.style === "fill") layer("fills", fills, labels, visible);
      for (const [structure, sides] of this.#remembered("edges", [labels, visible], () => edges(size, labels, visible))) {
        const thickness = 1 + (structure.id === viewer.structure) + (Math.min(at.width, at.height) > 4 * devicePixelRatio);
        context.fillStyle = `rgb(${structure.colour})`;
        drawEdges(context, sides, at, Math.round(thickness * devicePixelRatio));
      }
    }
    this.placeMarks();
    this.slider.value = shown.index;
    const number = viewer.fileIndex(this.axis, shown.index) + 1;
    this.title.textContent = `${viewer.scan.planes[this.axis]} · ${number} / ${viewer.scan.shape[this.axis]}`;
  }

  #pixelAt({ clientX, clientY }) {
    if (!this.shown) return null;
    const [box, at] = [this.canvas.getBoundingClientRect(), this.#placement];
    return {
      x: ((clientX - box.left) * devicePixelRatio - at.left) / at.width,
      y: ((clientY - box.top) * devicePixelRatio - at.top) / at.height,
    };
  }

  #voxelAt({ x, y }) {
    return this.viewer.cursor.with(this.rowAxis, Math.floor(y)).with(this.columnAxis, Math.floor(x));
  }

  #hover(point) {
    this.#pointer = point;
    const { columns, rows } = this.size ?? {};
    if (point && point.x >= 0 && point.x < columns && point.y >= 0 && point.y < rows) {
      const pixel = Math.floor(point.y) * columns + Math.floor(point.x);
      this.viewer.probe(this.shown.image[pixel], this.#labels[pixel]);
    } else this.viewer.probe();
    this.placeMarks();
  }

  #turn(event) {
    event.preventDefault();
    if (!this.shown) return;
    const distance = event.deltaMode ? event.deltaY * WHEEL_STEP : event.deltaY;
    if (event.ctrlKey || event.metaKey) return this.zoom(Math.exp(-clamp(distance, -25, 25) / 120));
    // A touchpad sends many small turns, and a wheel one large turn for each notch.
    this.#wheel += distance;
    if (Math.abs(this.#wheel) < WHEEL_STEP) return;
    this.viewer.step(this.axis, Math.sign(this.#wheel));
    this.#wheel = 0;
  }

  #press(event) {
    if (!this.shown) return;
    document.activeElement?.blur();
    this.endDrag();
    const drag = this.#dragFor(event);
    this.#dragging = new AbortController();
    const on = (type, listener) => this.canvas.addEventListener(type, listener, { signal: this.#dragging.signal });
    this.canvas.setPointerCapture(event.pointerId);
    on("pointermove", drag);
    on("lostpointercapture", () => this.endDrag());
    drag(event);
  }

  /** What a drag that starts with this press does with each move. */
  #dragFor(press) {
    const { viewer, view } = this;
    const start = this.#pixelAt(press);
    if (press.button === 2) {
      const [low, high] = viewer.window;
      return ({ clientX, clientY }) => {
        const width = (high - low) * Math.exp((clientX - press.clientX) / 200);
        viewer.setWindow(width, (low + high) / 2 + ((high - low) * (clientY - press.clientY)) / 300);
      };
    }
    if (press.button === 1 || press.shiftKey) {
      return (event) => {
        const { x, y } = this.#pixelAt(event);
        Object.assign(view, { x: view.x + start.x - x, y: view.y + start.y - y });
        this.redraw();
      };
    }
    if (viewer.tool === "cursor") return (event) => viewer.moveTo(this.#voxelAt(this.#pixelAt(event)));

    const stroke = viewer.begin({ axis: this.axis, index: this.shown.index, frame: this.shown.frame });
    const pixels = new Set();
    let last = start;
    return (event) => {
      // It must not go on unseen, in a slice that has been scrolled away.
      if (this.shown.index !== stroke.index || this.shown.frame !== stroke.frame) return this.endDrag();
      const point = this.#pixelAt(event);
      for (const pixel of pixelsNear(last, point, viewer.brushMm / 2, this.size)) pixels.add(pixel);
      last = point;
      this.#stroke = { ...stroke, runs: runsOf(pixels) };
      this.redraw();
    };
  }
}
