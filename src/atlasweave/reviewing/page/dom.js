// Small helpers for the page. Text only ever enters it as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export const rounded = (value, digits = 4) => Number(value.toPrecision(digits));

export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

let toastTimer;

export function toast(text, isProblem = false) {
  Object.assign($("toast"), { textContent: text, hidden: false, className: isProblem ? "problem" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), 2500 + 50 * text.length);
}
