// Joins the list, the viewer and the server.

import { showAbout, StructureList } from "./details.js";
import { $, counted, toast } from "./dom.js";
import { listenToKeys } from "./keys.js";
import { ScanList } from "./list.js";
import { Outbox } from "./outbox.js";
import { get, post, Unreachable } from "./server.js";
import { Viewer } from "./viewer.js";

const POLL_MS = 1000;
const BUSY_POLL_MS = 300;
const TYPING_PAUSE_MS = 400;

const folder = await get("folder");
const list = new ScanList(open);
const viewer = new Viewer({
  onStroke: (stroke) => edit("stroke", stroke),
  onError: report,
  onShown,
  onStructures: () => structures.draw(),
});
const structures = new StructureList(viewer, attempt(goToStructure));
const outbox = new Outbox(folder.key, { onSaved, onDropped: report, onChange: showSaving });

/** The description of the selected scan; null while it opens, or if it cannot. */
let scan = null;
/** Its labels as the user sees them: their revision, or the id of the last edit since. */
let seen = null;
let version = -1;
let task = null;
let isConnected = true;
let folderProblems = [];
let commentTimer = null;

function report(error) {
  if (error instanceof Unreachable) isConnected = false;
  else toast(error.message, true);
  showSaving();
}

function attempt(action) {
  return (...given) => action(...given).catch(report);
}

// Opening scans

async function open(name) {
  if (name === list.selected && scan) return;
  finishInput();
  list.select(name);
  scan = null;
  const row = list.rows.get(name);
  history.replaceState(null, "", `${location.pathname}${location.search}#${encodeURIComponent(name)}`);
  showComment();
  showAbout(row, null);
  cover(`Opening ${name}…`, "", "waiting");
  showControls();
  try {
    const opened = await get("scan", { name });
    if (list.selected !== name || scan) return;
    viewer.open((scan = opened), outbox.waiting(name, "stroke").map(({ body }) => body));
    seen = lastEdit(name)?.id ?? opened.revision;
    showScan();
    structures.reveal();
  } catch (error) {
    if (list.selected !== name) return;
    cover(row.labelled ? "This scan cannot be shown" : "Not labelled yet", error.message);
  }
}

/** The next scan is read only once this one is on the screen, so as not to delay it. */
function onShown() {
  if (!scan || !viewer.isShown || $("cover").hidden) return;
  $("cover").hidden = true;
  showControls();
  const next = list.nextOpen() ?? list.neighbour(1);
  if (next) post("preload", { name: next }).catch(report);
}

function goBy(step) {
  const name = list.neighbour(step);
  if (name) open(name);
}

/** Show the open scan as the server has it, unless some of its edits are still on their way. */
function take(description) {
  if (description.name !== scan?.name || lastEdit(scan.name)) return;
  seen = description.revision;
  viewer.strokesSaved();
  if (JSON.stringify(description) === JSON.stringify(scan)) return;
  if (description.image !== scan.image) viewer.open((scan = description));
  else viewer.update((scan = description));
  showScan();
  structures.draw();
}

async function goToStructure({ id, name }) {
  if (viewer.tool !== "cursor") return; // it was picked to paint with, here
  const asked = scan.name;
  const voxel = await get("structure", { name: asked, id, frame: viewer.frame });
  if (asked !== scan?.name) return;
  if (voxel) viewer.moveTo(voxel);
  else toast(`${name} has no voxels in this scan.`);
}

// Changes

const lastEdit = (name) => outbox.waiting(name, "stroke", "history").at(-1);

/** Hand over a stroke that is being drawn, and a comment that is being typed. */
function finishInput() {
  viewer.endDrags();
  saveComment();
}

function edit(path, body) {
  seen = outbox.add(path, { ...body, seen });
}

function stepHistory(direction) {
  finishInput();
  edit("history", { name: scan.name, direction });
}

async function judge(decision) {
  finishInput();
  const { name } = scan;
  outbox.add("verdict", { name, decision, seen });
  await outbox.send();
  const isSaved = list.rows.get(name).standing === decision && !outbox.waiting(name, "verdict").length;
  if (!decision || !isSaved || list.selected !== name) return;
  const next = list.nextOpen();
  if (next) open(next);
  else toast(list.count("open") ? "Every scan in this list has a verdict." : "Every scan has a verdict.");
}

function saveComment() {
  if (commentTimer === null) return;
  clearTimeout(commentTimer);
  commentTimer = null;
  outbox.add("comment", { name: list.selected, comment: $("comment").value.trim() });
}

function onSaved(path, answer) {
  if (path === "stroke" || path === "history") return take(answer);
  list.update([answer]);
  showScan();
}

// Long tasks

/** Start one that needs the changes to its scan, or to all scans, to be on the disk. */
async function startOnceSaved(path, { name }) {
  finishInput();
  await outbox.send();
  if (outbox.entries.some(({ body }) => body.name === (name ?? body.name))) {
    throw new Error("Your last changes are not saved yet.");
  }
  await start(path, { name });
}

async function start(path, body) {
  showTask(await post(path, body));
}

function toggleUncertainty() {
  const isMissing = scan.uncertainty === null;
  viewer.set({ showsUncertainty: isMissing || !viewer.showsUncertainty });
  if (isMissing) attempt(start)("uncertainty", { name: scan.name });
}

function confirmLearning() {
  const accepted = list.count("accepted");
  const rest = [...list.rows.values()].filter((row) => row.standing !== "accepted" && !row.corrected);
  $("confirm-title").textContent = `Learn from ${counted(accepted, "accepted scan")}?`;
  $("confirm-text").textContent =
    `This adds ${accepted === 1 ? "it" : "them"} to the library “${folder.library}”, ` +
    `and labels ${counted(rest.length, "other scan")} again. Verdicts lapse where labels change.`;
  $("confirm").returnValue = "";
  $("confirm").showModal();
}

// Showing the state

function cover(title, text, className = "") {
  Object.assign($("cover"), { hidden: false, className });
  $("cover-title").textContent = title;
  $("cover-text").textContent = text;
}

function showComment() {
  const { comment } = outbox.waiting(list.selected, "comment").at(-1)?.body ?? list.rows.get(list.selected);
  $("comment").value = comment;
}

function showScan() {
  if (list.selected !== null) showAbout(list.rows.get(list.selected), scan);
  showControls();
}

function showControls() {
  const isReady = scan !== null && viewer.isShown;
  $("tools").disabled = $("accept").disabled = $("reject").disabled = !isReady;
  $("readout").inert = !isReady;
  $("comment").disabled = !list.rows.get(list.selected)?.labelled;
  $("undo").disabled = !(scan && (scan.can_undo || lastEdit(scan.name)));
  $("redo").disabled = !scan?.can_redo;
  $("refine").disabled = Boolean(task?.is_running);
  $("uncertainty").disabled = scan?.frames > 1;
  const accepted = list.count("accepted");
  $("learn").disabled = !accepted || Boolean(task?.is_running);
  $("learn").textContent = `Learn from ${accepted ? counted(accepted, "accepted scan") : "accepted scans"}`;
}

function showSaving() {
  const waiting = outbox.entries.length;
  $("saved").textContent = waiting ? (isConnected && !outbox.refusals.size ? "Saving…" : "Not saved") : "Saved";
  const refusals = [...outbox.refusals].map(([name, why]) => `Your last changes to ${name} are not saved. ${why}`);
  const kept = waiting ? ` This browser keeps your ${counted(waiting, "unsaved change")} until then.` : " All is saved.";
  const lost = `The server does not answer. Run the review command again on port ${folder.port}, and open its address.${kept}`;
  const problems = isConnected ? [...refusals, ...folderProblems] : [lost];
  $("banner-text").textContent = problems.join(" ");
  $("banner").hidden = !problems.length;
  $("discard").hidden = !(isConnected && refusals.length);
  showControls();
}

function showTask(latest) {
  const isNews = task?.is_running || (task?.number ?? 0) < (latest?.number ?? 0);
  if (isNews && !latest.is_running && version >= 0) {
    if (latest.message) toast(latest.message, latest.has_failed);
    if (latest.reorders) list.sort();
  }
  task = latest;
  $("task").hidden = !task?.is_running;
  if (task?.is_running) {
    $("task-text").textContent = task.total > 1 ? `${task.title}: ${task.done} of ${task.total}` : `${task.title}…`;
    if (task.total > 1) $("task-bar").value = task.done / task.total;
    else $("task-bar").removeAttribute("value");
  }
  showControls();
}

async function refresh() {
  const state = await get("state", { since: version });
  isConnected = true;
  folderProblems = state.problems;
  list.update(state.rows);
  showTask(state.task);
  version = state.version;
  const row = state.rows.find(({ name }) => name === list.selected);
  if (row) showScan();
  if (row && !scan && $("cover").className !== "waiting") open(row.name); // it may be labelled by now
  if (row && commentTimer === null && document.activeElement !== $("comment")) showComment();
  if (outbox.entries.length) outbox.send();
  showSaving();
}

/** Another tab, an editor or `segment` may have changed the open scan. */
async function refreshScan() {
  const [before, seenBefore] = [scan, seen];
  if (!before || lastEdit(before.name)) return;
  try {
    const latest = await get("scan", { name: before.name });
    if (scan === before && seen === seenBefore) take(latest); // otherwise it may be out of date
  } catch (error) {
    if (error instanceof Unreachable || scan !== before) throw error;
    scan = null;
    cover("This scan cannot be shown", error.message);
    showScan();
  }
}

async function poll() {
  await refresh().catch(report);
  if (isConnected) await refreshScan().catch(report);
  setTimeout(poll, task?.is_running ? BUSY_POLL_MS : POLL_MS);
}

// Starting

$("accept").onclick = () => judge("accepted");
$("reject").onclick = () => judge("rejected");
$("undo").onclick = () => stepHistory("undo");
$("redo").onclick = () => stepHistory("redo");
$("refine").onclick = () => attempt(startOnceSaved)("refine", { name: scan.name });
$("uncertainty").onclick = toggleUncertainty;
$("learn").onclick = confirmLearning;
$("help").onclick = () => $("keys").showModal();
$("confirm").onclose = () => $("confirm").returnValue && attempt(startOnceSaved)("learn", {});
$("discard").onclick = () => outbox.discardRefused();
$("comment").oninput = () => {
  clearTimeout(commentTimer);
  commentTimer = setTimeout(saveComment, TYPING_PAUSE_MS);
};
$("comment").onblur = saveComment;
addEventListener("pagehide", finishInput);
addEventListener("beforeunload", (event) => {
  finishInput();
  if (outbox.entries.length) event.preventDefault();
});
listenToKeys({ viewer, structures, goBy, judge, stepHistory });

$("folder").textContent = folder.name;
document.title = `${folder.name} · atlasweave review`;
await outbox.send();
await poll();
const remembered = decodeURIComponent(location.hash.slice(1));
open(list.rows.has(remembered) ? remembered : (list.nextOpen() ?? list.neighbour(1)));
