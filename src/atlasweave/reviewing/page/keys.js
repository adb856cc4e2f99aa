// The keyboard. The dialog in index.html lists these keys.

import { $ } from "./dom.js";

export function listenToKeys({ viewer, structures, goBy, judge, stepHistory }) {
  const press = (id) => () => $(id).click();
  const resize = (by) => () => {
    $("size").stepUp(by);
    viewer.set({});
  };
  const slices = (count) => () => viewer.step(viewer.active.axis, count);
  const frames = (count) => () => viewer.showFrame((viewer.frame + count + viewer.scan.frames) % viewer.scan.frames);
  const zoom = (factor) => () => viewer.active.zoom(factor);
  const always = {
    j: () => goBy(1),
    k: () => goBy(-1),
    c: () => $("comment").focus(),
    "/": () => $("search").select(),
    "?": press("help"),
  };
  // A held key must not pass scans that nobody has seen.
  const once = { a: press("accept"), r: press("reject"), x: () => judge(""), f: press("refine"), u: press("uncertainty") };
  const onScan = {
    v: () => viewer.set({ tool: "cursor" }),
    b: () => viewer.set({ tool: "brush" }),
    e: () => viewer.set({ tool: "eraser" }),
    "[": resize(-1),
    "]": resize(1),
    s: ({ shiftKey }) => structures.step(shiftKey ? -1 : 1),
    o: () => viewer.set({ style: viewer.style === "outline" ? "fill" : "outline" }),
    h: () => viewer.set({ style: viewer.style === "off" ? "outline" : "off" }),
    t: () => viewer.set({ channel: (viewer.channel + 1) % viewer.scan.channels.length }),
    arrowup: slices(-1),
    arrowdown: slices(1),
    pageup: slices(-10),
    pagedown: slices(10),
    arrowleft: frames(-1),
    arrowright: frames(1),
    "+": zoom(1.25),
    "=": zoom(1.25),
    "-": zoom(0.8),
    0: () => viewer.showWhole(),
    1: () => viewer.enlarge(0),
    2: () => viewer.enlarge(1),
    3: () => viewer.enlarge(2),
  };

  function actionFor(event) {
    const key = event.key.toLowerCase();
    // Some layouts type [ and ] with AltGr, which Windows reports as Ctrl and Alt.
    if (event.metaKey || (event.ctrlKey && !event.altKey)) {
      const step = { z: event.shiftKey ? "redo" : "undo", y: "redo" }[key];
      return step && !$("tools").disabled && (() => stepHistory(step));
    }
    if (event.altKey && /^([a-z\d]|arrow\w+)$/.test(key)) return undefined;
    return always[key] ?? (!$("tools").disabled && (onScan[key] ?? (!event.repeat && once[key])));
  }

  addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (document.querySelector("dialog[open]")) return;
    if (target.matches("select, input:not([type=range], [type=checkbox])")) {
      if (key === "Escape" || (key === "Enter" && target.matches("input"))) target.blur();
      return;
    }
    if (target.matches("[type=range]:focus-visible") && key.startsWith("Arrow")) return;
    const action = actionFor(event);
    if (!action) return;
    event.preventDefault();
    action(event);
  });

  // After a choice with the mouse, the keys belong to the viewer again.
  let usesMouse = false;
  addEventListener("pointerdown", () => (usesMouse = true), true);
  addEventListener("keydown", () => (usesMouse = false), true);
  addEventListener("change", ({ target }) => usesMouse && target.blur());
}
