// What the three planes share: the scan, the cursor, the window, the tool, and their controls.

import { valueChanges } from "./brush.js";
import { $, clamp, element, rounded } from "./dom.js";
import { Plane } from "./plane.js";

// Width and level in HU.
const CT_WINDOWS = { "Soft tissue": [400, 40], Lung: [1500, -600], Bone: [1800, 400], Brain: [80, 40] };

export class Viewer {
  scan = null;
  tool = "cursor";
  style = "outline";
  showsUncertainty = false;
  channel = 0;
  frame = 0;
  /** The id of the structure that the brush paints. */
  structure = null;
  hidden = new Set();
  /** Counts versions of the labels. Unlike their hash it never recurs, so no kept slice is stale. */
  revision = 0;
  /** Strokes that the saved labels lack, or that a plane may not have fetched yet. */
  #strokes = [];

  constructor({ onStroke, onError, onShown, onStructures }) {
    Object.assign(this, { onStroke, onError, onShown, onStructures });
    this.planes = [0, 1, 2].map((axis) => new Plane(this, axis));
    $("planes").append(...this.planes.map((plane) => plane.box));
    for (const setting of ["tool", "style"]) {
      for (const button of document.querySelectorAll(`[data-${setting}]`)) {
        button.onclick = () => this.set({ [setting]: button.dataset[setting] });
      }
    }
    $("size").oninput = () => this.set({});
    $("frame").oninput = () => this.showFrame($("frame").valueAsNumber);
    $("channel").onchange = () => this.set({ channel: $("channel").selectedIndex });
    $("width").onchange = $("level").onchange = () => this.setWindow($("width").valueAsNumber, $("level").valueAsNumber);
    $("preset").onchange = () => this.setWindow(...this.#presets[$("preset").value], $("preset").value);
    this.set({});
  }

  get window() {
    return this.windows[this.channel];
  }

  /** The slider counts in the scan's finest voxels, so that it suits scans of any scale. */
  get brushMm() {
    return $("size").valueAsNumber * Math.min(...this.scan.spacing_mm);
  }

  get isShown() {
    return this.planes.every((plane) => plane.shown);
  }

  /** The plane that keys act on. */
  get active() {
    return this.planes.find((plane) => plane.isPointedAt) ?? this.planes[this.mainAxis];
  }

  open(scan, unsavedStrokes = []) {
    Object.assign(this, { scan, cursor: scan.cursor, structure: scan.focus, frame: 0 });
    this.windows = scan.channels.map((channel) => channel.window);
    this.presetNames = scan.channels.map(() => "Auto window");
    this.channel = Math.min(this.channel, scan.channels.length - 1);
    this.#strokes = unsavedStrokes.map((stroke) => ({ stroke, savedIn: Infinity }));
    this.revision++;
    $("channel").replaceChildren(...scan.channels.map(({ name }) => element("option", {}, name)));
    $("channel").hidden = scan.channels.length < 2;
    $("frame").max = scan.frames - 1;
    $("frame-box").hidden = scan.frames < 2;
    for (const plane of this.planes) {
      plane.reset();
      plane.fit(scan.box);
    }
    this.enlarge(scan.slice_axis);
    this.update(scan);
  }

  /** Take a newer description of the open scan. */
  update(scan) {
    if (scan.revision !== this.scan.revision) this.revision++;
    this.scan = scan;
    this.members = new Map([[0, []]]);
    // The smallest of the structures that share a voxel comes last, and so is drawn on top.
    for (const { id, values } of scan.structures.toSorted((a, b) => b.volume_ml - a.volume_ml)) {
      for (const value of values) this.members.set(value, [...(this.members.get(value) ?? []), id]);
    }
    this.show(this.hidden);
  }

  /** Show all structures but these. */
  show(hidden) {
    const byId = new Map(this.scan.structures.map((structure) => [structure.id, structure]));
    const shown = (ids) => ids.filter((id) => !hidden.has(id)).map((id) => byId.get(id));
    this.set({ hidden, visible: new Map([...this.members].map(([value, ids]) => [value, shown(ids)])) });
  }

  set(changes) {
    Object.assign(this, changes);
    for (const setting of ["tool", "style"]) {
      for (const button of document.querySelectorAll(`[data-${setting}]`)) {
        button.ariaPressed = button.dataset[setting] === this[setting];
      }
    }
    if (!this.scan) return;
    const isUncertain = this.showsUncertainty && this.scan.uncertainty !== null;
    $("uncertainty").ariaPressed = isUncertain;
    $("scale").hidden = !isUncertain;
    $("size-text").value = `${rounded(this.brushMm, 2)} mm`;
    $("frame").value = $("frame-text").value = this.frame;
    $("channel").selectedIndex = this.channel;
    this.#showWindow();
    this.planes.forEach((plane) => plane.load());
  }

  setWindow(width, level, preset = "Custom") {
    if (width > 0 && Number.isFinite(level)) {
      this.windows[this.channel] = [level - width / 2, level + width / 2];
      this.presetNames[this.channel] = preset;
    }
    this.#showWindow();
    this.planes.forEach((plane) => plane.redraw());
  }

  showFrame(frame) {
    this.set({ frame });
    this.onStructures();
  }

  enlarge(axis) {
    this.mainAxis = axis;
    this.planes.forEach((plane) => plane.box.classList.toggle("main", plane.axis === axis));
  }

  showWhole() {
    this.planes.forEach((plane) => plane.fit(this.scan.shape.map((size) => [0, size])));
  }

  moveTo(voxel) {
    const before = this.cursor;
    this.cursor = voxel.map((index, axis) => clamp(index, 0, this.scan.shape[axis] - 1));
    for (const plane of this.planes) {
      if (this.cursor[plane.axis] === before[plane.axis]) plane.placeMarks();
      else plane.load();
    }
  }

  step(axis, slices) {
    this.moveTo(this.cursor.with(axis, this.cursor[axis] + slices));
  }

  /** A slice's index in the scan's file, which may run the other way. */
  fileIndex(axis, index) {
    return this.scan.reversed[axis] ? this.scan.shape[axis] - 1 - index : index;
  }

  /** What to ask the server for: the image, the labels and any uncertainty. */
  layerQueries() {
    const { scan, frame, channel, revision } = this;
    const { name, uncertainty } = scan;
    return [
      { name, frame, layer: "image", channel, version: scan.image },
      { name, frame, layer: "labels", version: revision },
      this.showsUncertainty && uncertainty !== null && { name, frame, layer: "uncertainty", version: uncertainty },
    ];
  }

  begin(place) {
    if (this.style === "off") this.set({ style: "outline" });
    if (this.tool === "brush" && this.hidden.has(this.structure)) {
      this.show(this.hidden.difference(new Set([this.structure])));
      this.onStructures();
    }
    const changes = valueChanges(this.members, this.hidden, this.tool === "brush" ? this.structure : null);
    return { name: this.scan.name, image: this.scan.image, ...place, changes };
  }

  finish(stroke) {
    if (!stroke.runs.length) return;
    this.#strokes.push({ stroke, savedIn: Infinity });
    this.onStroke(stroke);
  }

  endDrags() {
    this.planes.forEach((plane) => plane.endDrag());
  }

  /** The server's labels are the truth from now on: each stroke was saved, undone or discarded. */
  strokesSaved() {
    const unsaved = this.#strokes.filter(({ savedIn }) => savedIn === Infinity);
    if (!unsaved.length) return;
    this.revision++;
    for (const entry of unsaved) entry.savedIn = this.revision;
    this.set({});
  }

  strokesAfter(revision) {
    const oldest = Math.min(...this.planes.map((plane) => plane.shown?.revision ?? this.revision));
    this.#strokes = this.#strokes.filter(({ savedIn }) => savedIn > oldest);
    return this.#strokes.filter(({ savedIn }) => savedIn > revision).map(({ stroke }) => stroke);
  }

  probe(intensity, label) {
    if (intensity === undefined) return ($("probe").textContent = "");
    const unit = this.scan.channels[this.channel].is_hounsfield ? " HU" : "";
    const names = this.scan.structures.filter(({ values }) => values.includes(label)).map(({ name }) => name);
    const value = Number.isNaN(intensity) ? "Not measured" : `${rounded(intensity, 5)}${unit}`;
    $("probe").textContent = [value, ...names].join(" · ");
  }

  get #presets() {
    const { window, range, is_hounsfield: isCt } = this.scan.channels[this.channel];
    const widthAndLevel = ([low, high]) => [high - low, (low + high) / 2];
    return { "Auto window": widthAndLevel(window), "Full range": widthAndLevel(range), ...(isCt && CT_WINDOWS) };
  }

  #showWindow() {
    const [low, high] = this.window;
    $("width").value = rounded(high - low);
    $("level").value = rounded((low + high) / 2);
    const names = Object.keys(this.#presets);
    if ($("preset").length !== names.length + 1) {
      const custom = element("option", { hidden: true }, "Custom");
      $("preset").replaceChildren(...names.map((name) => element("option", {}, name)), custom);
    }
    $("preset").value = this.presetNames[this.channel];
  }
}
