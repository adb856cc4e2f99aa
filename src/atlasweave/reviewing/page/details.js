// The right-hand panel: what is known of the open scan, and its structures.

import { $, capitalised, element, rounded } from "./dom.js";

export function showAbout(row, scan) {
  $("name").textContent = row.name;
  $("geometry").textContent = scan?.geometry ?? "";
  const chips = [
    row.standing && [row.standing === "lapsed" ? "Changed since its verdict" : capitalised(row.standing), row.standing],
    row.corrected && ["Corrected"],
    row.confidence !== null && [`Expected Dice ${row.confidence.toFixed(2)}`],
  ].filter(Boolean);
  $("chips").replaceChildren(...chips.map(([text, className = ""]) => element("span", { className }, text)));
  $("doubts").replaceChildren(...row.doubts.map((doubt) => element("li", {}, doubt)));
  const notes = [...row.remarks, ...(scan?.notes ?? [])];
  $("notes").replaceChildren(...notes.map((note) => element("li", {}, capitalised(note))));
  $("structure-box").hidden = !scan;
}

export class StructureList {
  constructor(viewer, onPick) {
    Object.assign(this, { viewer, onPick });
    $("structure-search").oninput = () => this.draw();
    $("all-structures").onchange = ({ target }) => {
      this.#show(this.#matching, target.checked);
      this.draw();
    };
  }

  get #matching() {
    const wanted = $("structure-search").value.trim().toLowerCase();
    return this.viewer.scan.structures.filter(({ name }) => name.toLowerCase().includes(wanted));
  }

  draw() {
    $("structures").replaceChildren(...this.#matching.map((structure) => this.#line(structure)));
    this.#sumUp();
  }

  #sumUp() {
    const [matching, { hidden }] = [this.#matching, this.viewer];
    const shown = matching.filter(({ id }) => !hidden.has(id)).length;
    Object.assign($("all-structures"), { checked: shown > 0, indeterminate: shown > 0 && shown < matching.length });
  }

  reveal() {
    this.draw();
    $("structures").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  }

  pick(structure) {
    this.viewer.structure = structure.id;
    this.#show([structure], true);
    this.reveal();
    this.onPick(structure);
  }

  step(by) {
    const matching = this.#matching;
    const at = matching.findIndex(({ id }) => id === this.viewer.structure);
    if (matching.length) this.pick(matching.at((at + by) % matching.length));
  }

  #show(structures, isShown) {
    const ids = new Set(structures.map(({ id }) => id));
    this.viewer.show(isShown ? this.viewer.hidden.difference(ids) : this.viewer.hidden.union(ids));
    this.#sumUp();
  }

  #line(structure) {
    const { id, name, colour, confidence } = structure;
    const volume = this.viewer.scan.volumes_ml[this.viewer.frame]?.[id] ?? structure.volume_ml;
    const box = element("input", { type: "checkbox", checked: !this.viewer.hidden.has(id), ariaLabel: `Show ${name}` });
    box.style.setProperty("--colour", `rgb(${colour})`);
    box.onchange = () => this.#show([structure], box.checked);
    return element(
      "li",
      { ariaCurrent: id === this.viewer.structure, className: volume ? "" : "absent" },
      box,
      element("button", { title: name, onclick: () => this.pick(structure) }, name),
      element("span", {}, volume ? String(volume >= 100 ? Math.round(volume) : rounded(volume, 2)) : "–"),
      element("span", {}, confidence?.toFixed(2) ?? ""),
    );
  }
}
