// Changes on their way to the disk, in the order in which they were made: strokes, undo and redo,
// verdicts and comments. The browser keeps each until the server has saved it, so neither a closed
// tab nor a killed server loses one. Any tab may send them.

import { post, Unreachable, Unseen } from "./server.js";

export class Outbox {
  /** Why the server would not save a scan's changes, by its name. */
  refusals = new Map();
  #unstored = new Map();
  #count = 0;

  constructor(folderKey, { onSaved, onDropped, onChange }) {
    Object.assign(this, { prefix: `atlasweave ${folderKey} `, onSaved, onDropped, onChange });
  }

  /** The oldest first. */
  get entries() {
    const stored = Object.keys(localStorage)
      .filter((key) => key.startsWith(this.prefix))
      .map((key) => JSON.parse(localStorage.getItem(key)));
    return [...stored, ...this.#unstored.values()]
      .filter(Boolean)
      .sort((a, b) => (a.id < b.id ? -1 : 1));
  }

  /** The waiting changes of some kinds to one scan. */
  waiting(name, ...paths) {
    return this.entries.filter(({ path, body }) => body.name === name && paths.includes(path));
  }

  /** Returns the change's id. */
  add(path, body) {
    const id = `${Date.now()}-${String(this.#count++).padStart(6, "0")}-${crypto.randomUUID()}`;
    const entry = { id, path, body };
    try {
      localStorage.setItem(this.prefix + id, JSON.stringify(entry));
    } catch {
      this.#unstored.set(id, entry); // the storage is full
    }
    this.onChange();
    this.send();
    return id;
  }

  /** Resolves when all that can be saved just now has been. */
  send() {
    return navigator.locks.request(this.prefix, async () => {
      const refusals = new Map();
      for (const { id, path, body } of this.entries) {
        if (refusals.has(body.name)) continue;
        try {
          const answer = await post(path, { ...body, id });
          this.#remove(id);
          this.onSaved(path, answer);
        } catch (error) {
          if (error instanceof Unreachable) break;
          if (error instanceof Unseen) {
            this.#remove(id);
            this.onDropped(error);
          } else refusals.set(body.name, error.message);
        }
      }
      this.refusals = refusals;
      this.onChange();
    });
  }

  discardRefused() {
    for (const { id, body } of this.entries) if (this.refusals.has(body.name)) this.#remove(id);
    this.refusals = new Map();
    this.onChange();
  }

  #remove(id) {
    localStorage.removeItem(this.prefix + id);
    this.#unstored.delete(id);
  }
}
