// The list of scans. Only the rows in view are in the document.

import { $, capitalised, clamp, counted, element } from "./dom.js";

const ROW_HEIGHT = 48;
const MARKS = { accepted: "✓", rejected: "✕", doubtful: "!", lapsed: "↻" };

const isJudged = (row) => row.standing === "accepted" || row.standing === "rejected";
const isOpen = (row) => row.labelled && !isJudged(row);
const FILTERS = {
  all: () => true,
  open: isOpen,
  doubtful: (row) => row.doubts.length > 0,
  accepted: (row) => row.standing === "accepted",
  rejected: (row) => row.standing === "rejected",
  corrected: (row) => row.corrected,
  commented: (row) => row.comment,
};
const collator = new Intl.Collator(undefined, { numeric: true });
const ORDERS = {
  doubt: (a, b) => a.rank - b.rank,
  confidence: (a, b) => (a.confidence ?? 2) - (b.confidence ?? 2) || a.rank - b.rank,
  name: (a, b) => collator.compare(a.name, b.name),
};

export class ScanList {
  rows = new Map();
  selected = null;
  #order = [];
  #shown = [];

  constructor(onPick) {
    $("list").onscroll = () => this.#draw();
    new ResizeObserver(() => this.#draw()).observe($("list"));
    $("search").oninput = $("filter").onchange = () => {
      $("list").scrollTop = 0;
      this.#filter();
    };
    $("search").onkeydown = ({ key }) => key === "Enter" && this.#shown[0] && onPick(this.#shown[0].name);
    $("sort").onchange = () => this.sort();
    $("rows").onpointerdown = ({ target }) => {
      const row = target.closest(".row");
      if (row) onPick(row.dataset.name);
    };
  }

  /** Rows keep their places, so that a correction does not move a scan while it is open. */
  update(rows) {
    for (const row of rows) this.rows.set(row.name, Object.assign(this.rows.get(row.name) ?? {}, row));
    if (this.#order.length < this.rows.size) this.sort();
    else if (rows.length) this.#filter();
  }

  sort() {
    this.#order = [...this.rows.values()].sort(ORDERS[$("sort").value]);
    this.#filter();
  }

  select(name) {
    this.selected = name;
    const list = $("list");
    const top = this.#shown.findIndex((row) => row.name === name) * ROW_HEIGHT;
    if (top >= 0) list.scrollTop = clamp(list.scrollTop, top + 2 * ROW_HEIGHT - list.clientHeight, top);
    this.#draw();
  }

  /** The name of the nearest shown scan after (1) or before (-1) the selected one. */
  neighbour(step) {
    const { before, after } = this.#around();
    return (step > 0 ? after[0] : before.at(-1))?.name;
  }

  /** The next shown scan that has no verdict, starting again from the top if need be. */
  nextOpen() {
    const { before, after } = this.#around();
    return (after.find(isOpen) ?? before.find(isOpen))?.name;
  }

  count(filter) {
    return this.#order.filter(FILTERS[filter]).length;
  }

  #around() {
    const at = this.#order.findIndex((row) => row.name === this.selected);
    const shown = new Set(this.#shown);
    const among = (rows) => rows.filter((row) => shown.has(row));
    return { before: among(this.#order.slice(0, Math.max(at, 0))), after: among(this.#order.slice(at + 1)) };
  }

  #filter() {
    const wanted = $("search").value.trim().toLowerCase();
    const matches = (row) => [row.name, row.comment, ...row.doubts].some((text) => text.toLowerCase().includes(wanted));
    this.#shown = this.#order.filter(FILTERS[$("filter").value]).filter(matches);
    $("shown").textContent = counted(this.#shown.length, "scan");
    $("no-rows").hidden = this.#shown.length > 0;
    $("rows").style.height = `${this.#shown.length * ROW_HEIGHT}px`;
    this.#draw();

    const [accepted, rejected, open] = ["accepted", "rejected", "open"].map((kind) => this.count(kind));
    const total = accepted + rejected + open;
    $("share-accepted").style.width = `${(100 * accepted) / total}%`;
    $("share-rejected").style.width = `${(100 * rejected) / total}%`;
    $("progress-text").textContent = `${(total - open).toLocaleString("en")} of ${total.toLocaleString("en")} reviewed`;
  }

  #draw() {
    const first = Math.max(Math.floor($("list").scrollTop / ROW_HEIGHT) - 4, 0);
    const inView = this.#shown.slice(first, first + Math.ceil($("list").clientHeight / ROW_HEIGHT) + 8);
    $("rows").replaceChildren(...inView.map((row, n) => this.#line(row, first + n)));
  }

  #line(row, position) {
    const state = row.labelled ? row.standing || (row.doubts.length ? "doubtful" : "") : "missing";
    const line = element(
      "div",
      { className: "row", role: "option", ariaSelected: row.name === this.selected, title: row.name },
      element("i", { className: `mark ${state}`, ariaHidden: true }, MARKS[state] ?? ""),
      element("b", {}, row.name),
      element("span", {}, row.confidence?.toFixed(2) ?? ""),
      element("small", {}, summary(row)),
    );
    line.dataset.name = row.name;
    line.style.top = `${position * ROW_HEIGHT}px`;
    return line;
  }
}

function summary(row) {
  if (!row.labelled) return "Not labelled yet";
  const standing = row.standing === "lapsed" ? "Changed since its verdict" : capitalised(row.standing);
  const parts = [standing, row.corrected && "Corrected", row.comment && `“${row.comment}”`].filter(Boolean);
  return parts.join(" · ") || row.doubts[0] || (row.weakest ? `Lowest: ${row.weakest}` : "To review");
}
