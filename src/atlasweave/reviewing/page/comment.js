// The box for the selected scan's comment.

import { $ } from "./dom.js";

const TYPING_PAUSE_MS = 400;

export class CommentBox {
  #name = null;
  #timer = null;

  constructor(outbox) {
    this.outbox = outbox;
    $("comment").onblur = () => this.save();
    $("comment").oninput = () => {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.save(), TYPING_PAUSE_MS);
    };
  }

  /** Show a row's comment, unless the user is at work on it. */
  show(row) {
    if (row.name === this.#name && document.activeElement === $("comment")) return;
    this.save();
    this.#name = row.name;
    $("comment").value = (this.outbox.waiting(row.name, "comment").at(-1)?.body ?? row).comment;
  }

  save() {
    if (this.#timer === null) return;
    clearTimeout(this.#timer);
    this.#timer = null;
    this.outbox.add("comment", { name: this.#name, comment: $("comment").value.trim() });
  }
}
