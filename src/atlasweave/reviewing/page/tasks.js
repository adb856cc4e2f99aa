// The server's long tasks: asking before one, and showing its progress and its outcome.

import { $, counted, toast } from "./dom.js";

export class TaskBar {
  /** Undefined until the server's first answer, and null if it has had no task. */
  #task;

  constructor(onReordered) {
    this.onReordered = onReordered;
  }

  get isBusy() {
    return Boolean(this.#task?.is_running);
  }

  show(task) {
    const isNews = this.#task !== undefined && (this.isBusy || (this.#task?.number ?? 0) < task?.number);
    if (isNews && task && !task.is_running) {
      if (task.message) toast(task.message, task.has_failed);
      if (task.reorders) this.onReordered();
    }
    this.#task = task;
    $("task").hidden = !this.isBusy;
    if (!this.isBusy) return;
    $("task-text").textContent = task.total > 1 ? `${task.title}: ${task.done} of ${task.total}` : `${task.title}…`;
    if (task.total > 1) $("task-bar").value = task.done / task.total;
    else $("task-bar").removeAttribute("value");
  }
}

export function confirmLearning(list, library) {
  const accepted = list.count("accepted");
  const rest = [...list.rows.values()].filter((row) => row.standing !== "accepted" && !row.corrected);
  $("confirm-title").textContent = `Learn from ${counted(accepted, "accepted scan")}?`;
  $("confirm-text").textContent =
    `This adds ${accepted === 1 ? "it" : "them"} to the library “${library}”, ` +
    `and labels ${counted(rest.length, "other scan")} again. Rejections lapse where labels change.`;
  $("confirm").returnValue = "";
  $("confirm").showModal();
}
