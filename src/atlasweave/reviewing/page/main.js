// Joins the list, the viewer and the server.

import { CommentBox } from "./comment.js";
import { showAbout, StructureList } from "./details.js";
import { $, counted, toast } from "./dom.js";
import { listenToKeys } from "./keys.js";
import { ScanList } from "./list.js";
import { Outbox } from "./outbox.js";
import { get, post, Unreachable } from "./server.js";
import { confirmLearning, TaskBar } from "./tasks.js";
import { Viewer } from "./viewer.js";

const POLL_MS = 1000;
const BUSY_POLL_MS = 300;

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
const comment = new CommentBox(outbox);
const taskBar = new TaskBar(() => list.sort());

/** The description of the selected scan; null while it opens, or if it cannot. */
let scan = null;
/** Its labels as the user sees them: their revision, or the id of the last edit since. */
let seen = null;
let version = -1;
let isConnected = true;
let folderProblems = [];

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
  comment.show(row);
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
  comment.save();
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
  taskBar.show(await post(path, body));
  showControls();
}

function toggleUncertainty() {
  const isMissing = scan.uncertainty === null;
  viewer.set({ showsUncertainty: isMissing || !viewer.showsUncertainty });
  if (isMissing) attempt(start)("uncertainty", { name: scan.name });
}

// Showing the state

function cover(title, text, className = "") {
  Object.assign($("cover"), { hidden: false, className });
  $("cover-title").textContent = title;
  $("cover-text").textContent = text;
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
  $("refine").disabled = taskBar.isBusy;
  $("uncertainty").disabled = scan?.frames > 1;
  const accepted = list.count("accepted");
  $("learn").disabled = !accepted || taskBar.isBusy;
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

async function refresh() {
  const state = await get("state", { since: version });
  isConnected = true;
  folderProblems = state.problems;
  list.update(state.rows);
  taskBar.show(state.task);
  version = state.version;
  const row = state.rows.find(({ name }) => name === list.selected);
  if (row) showScan();
  if (row && !scan && $("cover").className !== "waiting") open(row.name); // it may be labelled by now
  if (row) comment.show(row);
  outbox.send();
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
  setTimeout(poll, taskBar.isBusy ? BUSY_POLL_MS : POLL_MS);
}

// Starting

$("accept").onclick = () => judge("accepted");
$("reject").onclick = () => judge("rejected");
$("undo").onclick = () => stepHistory("undo");
$("redo").onclick = () => stepHistory("redo");
$("refine").onclick = () => attempt(startOnceSaved)("refine", { name: scan.name });
$("uncertainty").onclick = toggleUncertainty;
$("learn").onclick = () => confirmLearning(list, folder.library);
$("help").onclick = () => $("keys").showModal();
$("confirm").onclose = () => $("confirm").returnValue && attempt(startOnceSaved)("learn", {});
$("discard").onclick = () => outbox.discardRefused();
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
