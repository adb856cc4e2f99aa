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
  onStroke: (stroke) => outbox.add("stroke", stroke),
  onError: report,
  onShown,
  onFrame: () => structures.draw(),
});
const structures = new StructureList(viewer, attempt(goToStructure));
const outbox = new Outbox(folder.key, { onSaved, onChange: showSaving });

/** The description of the selected scan; null while it opens, or if it cannot. */
let scan = null;
let version = -1;
let task = null;
let isConnected = true;
let isJudging = false;
let folderProblems = [];
let commentTimer = null;
let lastChange = Promise.resolve();

function report(error) {
  if (error instanceof Unreachable) isConnected = false;
  else toast(error.message, true);
  showSaving();
}

function attempt(action) {
  return (...given) => action(...given).catch(report);
}

/** Changes to the open scan, and news of it, take turns: an old answer never follows a new one. */
function inTurn(action) {
  return (lastChange = lastChange.then(action).catch(report));
}

// Opening scans

async function open(name) {
  if (name === list.selected && scan) return;
  saveComment();
  list.select(name);
  scan = null;
  const row = list.rows.get(name);
  history.replaceState(null, "", `${location.pathname}${location.search}#${encodeURIComponent(name)}`);
  $("comment").value = row.comment;
  showAbout(row, null);
  cover(`Opening ${name}…`, "", "waiting");
  showControls();
  try {
    const opened = await get("scan", { name });
    if (list.selected !== name || scan) return;
    viewer.open((scan = opened));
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

function take(description) {
  if (description.name !== scan?.name) return;
  if (!outbox.entries.length) viewer.strokesSaved();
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

// Verdicts and comments

async function judge(decision) {
  if (isJudging || !scan || !viewer.isShown) return;
  isJudging = true;
  const { name } = scan;
  saveComment();
  await afterStrokes(async () => {
    list.update([await post("verdict", { name, decision, revision: scan.revision })]);
    if (list.selected !== name) return;
    showScan();
    const next = decision && list.nextOpen();
    if (next) open(next);
    else if (decision) toast(list.count("open") ? "Every scan in this list has a verdict." : "Every scan has a verdict.");
  });
  isJudging = false;
}

function saveComment() {
  if (commentTimer === null) return;
  clearTimeout(commentTimer);
  commentTimer = null;
  outbox.add("comment", { name: list.selected, comment: $("comment").value.trim() });
}

// Correcting

function onSaved(path, { name }, answer) {
  if (path === "comment") return list.update([answer]);
  if (name === scan?.name) $("undo").disabled = false;
  if (!outbox.entries.some((entry) => entry.path === "stroke")) take(answer);
}

/** Run something that needs all strokes on the open scan to be on the disk. */
function afterStrokes(action) {
  const { name } = scan;
  return inTurn(async () => {
    await outbox.send();
    if (outbox.entries.some(({ body }) => body.name === name)) {
      throw new Error("Your last changes to this scan are not saved yet.");
    }
    if (name === scan?.name) await action();
  });
}

function change(path) {
  return afterStrokes(async () => {
    const description = await post(path, { name: scan.name, revision: scan.revision });
    viewer.dropStrokes();
    take(description);
  });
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

function showScan() {
  if (list.selected !== null) showAbout(list.rows.get(list.selected), scan);
  showControls();
}

function showControls() {
  const isReady = scan !== null && viewer.isShown;
  $("tools").disabled = $("accept").disabled = $("reject").disabled = !isReady;
  $("readout").inert = !isReady;
  $("comment").disabled = !list.rows.get(list.selected)?.labelled;
  $("undo").disabled = !(scan?.can_undo || outbox.entries.length);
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
  if (row && commentTimer === null && document.activeElement !== $("comment") && !outbox.entries.length) {
    $("comment").value = row.comment;
  }
  if (outbox.entries.length) outbox.send();
  showSaving();
}

/** Another tab, an editor or `segment` may have changed the open scan. */
async function refreshScan() {
  const before = scan;
  if (!before || outbox.entries.length) return;
  try {
    const latest = await get("scan", { name: before.name });
    if (scan !== before || outbox.entries.length) return;
    if (latest.revision !== before.revision) viewer.dropStrokes();
    take(latest);
  } catch (error) {
    if (error instanceof Unreachable || scan !== before) throw error;
    scan = null;
    cover("This scan cannot be shown", error.message);
    showScan();
  }
}

async function poll() {
  await refresh().catch(report);
  if (isConnected) await inTurn(refreshScan);
  setTimeout(poll, task?.is_running ? BUSY_POLL_MS : POLL_MS);
}

// Starting

$("accept").onclick = () => judge("accepted");
$("reject").onclick = () => judge("rejected");
$("undo").onclick = () => change("undo");
$("redo").onclick = () => change("redo");
$("refine").onclick = () => afterStrokes(() => start("refine", { name: scan.name }));
$("uncertainty").onclick = toggleUncertainty;
$("learn").onclick = confirmLearning;
$("help").onclick = () => $("keys").showModal();
$("confirm").onclose = () => $("confirm").returnValue && outbox.send().then(attempt(() => start("learn")));
$("discard").onclick = () => {
  outbox.discardRefused();
  viewer.dropStrokes();
};
$("comment").oninput = () => {
  clearTimeout(commentTimer);
  commentTimer = setTimeout(saveComment, TYPING_PAUSE_MS);
};
$("comment").onblur = saveComment;
addEventListener("pagehide", saveComment);
listenToKeys({ viewer, structures, goBy, judge, change });

$("folder").textContent = folder.name;
document.title = `${folder.name} · atlasweave review`;
await outbox.send();
await poll();
const remembered = decodeURIComponent(location.hash.slice(1));
open(list.rows.has(remembered) ? remembered : (list.nextOpen() ?? list.neighbour(1)));
