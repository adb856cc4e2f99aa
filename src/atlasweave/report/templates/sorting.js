// A click on a heading sorts its table. Cells without a value go last either way.
const collator = new Intl.Collator(undefined, { numeric: true });
addEventListener("click", ({ target }) => {
  const heading = target.closest("th");
  if (!heading) return;
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].map((row) => [row.cells[heading.cellIndex].textContent, row]);
  const isEmpty = (text) => text === "" || text === "-";
  const areFigures = heading.cellIndex > 0 && rows.every(([text]) => isEmpty(text) || !isNaN(parseFloat(text)));
  const compare = areFigures ? (a, b) => parseFloat(a) - parseFloat(b) : collator.compare;
  rows.sort(([a], [b]) => isEmpty(a) - isEmpty(b) || sign * compare(a, b));
  body.replaceChildren(...rows.map(([, row]) => row));
});
