// The review page: a list of result rows, the study of the current row, and a keyboard shortcut for each correction.

import { capitalizeText, createElement } from "./dom.js";
import * as api from "./review_api.js";
import "./viewer.js";

const ROWS_PER_PAGE = 100;
const PREFETCH_STUDY_COUNT = 2;
const SEARCH_DEBOUNCE_MS = 200;
const PHASES = ["non-contrast", "arterial", "venous", "delayed"];

const findElement = (selector) => document.querySelector(selector);
const viewer = findElement("ct-study");
const formatCount = (count) => count.toLocaleString("en");

let rows = [];
let currentRow = null;
const undoStack = []; // `{row, volume}` for each saved correction; `volume.decision` is the previous correction

let lastAction = Promise.resolve();
let pendingActionCount = 0;

/** Run `action` after all previously enqueued actions have finished, and display its error if it fails. */
function enqueueAction(action) {
  pendingActionCount += 1;
  findElement("main").ariaBusy = "true";
  lastAction = lastAction
    .then(action)
    .catch((error) => showMessage(`${capitalizeText(error.message)}.`, { isError: true }))
    .finally(() => (findElement("main").ariaBusy = String(--pendingActionCount > 0)));
}

function showMessage(text, { isError = false } = {}) {
  findElement("#message").textContent = text;
  findElement("#message").classList.toggle("problem", isError);
}

function showProgress({ queue, decided }) {
  findElement("#progress").textContent = `${formatCount(queue)} to review, ${formatCount(decided)} decided`;
}

async function showCounts() {
  const counts = await api.fetchCounts();
  const formatCounts = (countsByName) =>
    Object.entries(countsByName).map(([name, count]) => `${formatCount(count)} ${name}`).join(", ");
  const summaries = [`${counts.name}: ${formatCounts(counts.statuses)}`, formatCounts(counts.phases)];
  findElement("#counts").textContent = summaries.filter(Boolean).join(". ");
  showProgress(counts);
}

function renderRows() {
  const createListItem = (row) =>
    createElement(
      row.decision ? "li.decided" : "li",
      { ariaCurrent: String(row === currentRow), onclick: () => enqueueAction(() => openRow(row)) },
      createElement("b", {}, row.decision ?? row.phase),
      createElement("small", {}, row.name),
      createElement("small", {}, row.concerns.join("; ") || row.status),
    );
  findElement("#rows").replaceChildren(...rows.map(createListItem));
  findElement("#rows [aria-current=true]")?.scrollIntoView({ block: "nearest" });
}

async function loadNextPage() {
  const page = await api.fetchRows({
    shown: findElement("#shown").value,
    words: findElement("#words").value,
    after: rows.at(-1)?.number ?? -1,
  });
  rows.push(...page);
  findElement("#more").hidden = page.length < ROWS_PER_PAGE;
  renderRows();
}

async function applyFilter() {
  rows = [];
  await loadNextPage();
  const isQueue = findElement("#shown").value === "queue";
  const searchText = findElement("#words").value;
  const emptyMessage = searchText ? `No row matches.${isQueue ? " Try All rows." : ""}` : "Nothing is listed here.";
  showMessage(rows.length ? "" : isQueue && !searchText ? "Nothing needs a person." : emptyMessage);
  await openRow(rows[0]);
}

/** Display the study of `row`, with the volume `volumeId` selected. */
async function openRow(row, volumeId = row?.id) {
  currentRow = row;
  viewer.showVolumes(volumeId ? await api.fetchStudy(volumeId) : [], api.fetchImages, volumeId);
  renderRows();
  prefetchStudies(rows.slice(rows.indexOf(row) + 1).filter((nextRow) => !nextRow.decision)).catch(() => {});
}

/** Cache the images of the first studies in `nextRows`. Stops when the current row changes. */
async function prefetchStudies(nextRows) {
  const initialRow = currentRow;
  await Promise.allSettled(viewer.cards.map((card) => api.fetchImages(card.volume)));
  const fetchedIds = new Set(viewer.cards.map((card) => card.volume.id));
  for (let studyCount = 0; studyCount < PREFETCH_STUDY_COUNT && currentRow === initialRow; studyCount += 1) {
    const nextRow = nextRows.find((row) => !fetchedIds.has(row.id));
    const volumes = nextRow ? await api.fetchStudy(nextRow.id) : [];
    for (const volume of volumes) fetchedIds.add(volume.id);
    await Promise.allSettled(volumes.map(api.fetchImages));
  }
}

/** Open the next row that satisfies `predicate` if `direction` is positive, and the previous row otherwise. */
async function moveSelection(direction, predicate = () => true) {
  const isNearEnd = rows.indexOf(currentRow) > rows.length - 10;
  if (direction > 0 && !findElement("#more").hidden && isNearEnd) await loadNextPage();
  const currentIndex = rows.indexOf(currentRow);
  const targetRow = direction > 0 ? rows.slice(currentIndex + 1).find(predicate) : rows[currentIndex - 1];
  if (targetRow) await openRow(targetRow);
}

async function saveCorrection(volumeId, correction) {
  showProgress(await api.putCorrection(volumeId, correction));
  for (const row of rows.filter((row) => row.id === volumeId)) row.decision = correction;
  viewer.updateDetails(await api.fetchStudy(volumeId));
  renderRows();
}

/** Save `correction` for the selected volume. If `correction` is null, accept the predicted label. */
async function correctSelectedVolume(correction) {
  const volume = viewer.selectedCard?.volume;
  if (!volume) return;
  if (!(correction ??= volume.label)) throw new Error("the model names no phase here; choose one, or exclude it");
  await saveCorrection(volume.id, correction);
  undoStack.push({ row: currentRow, volume });
  showMessage(`Saved: ${volume.name} is ${correction === "exclude" ? "excluded" : correction}.`);
  if (volume.id === currentRow?.id) await moveSelection(1, (row) => !row.decision);
}

async function undoCorrection() {
  if (!undoStack.length) return showMessage("There is nothing to undo.");
  const { row, volume } = undoStack.at(-1);
  await saveCorrection(volume.id, volume.decision);
  undoStack.pop();
  await openRow(rows.find((listedRow) => listedRow.id === row?.id), volume.id);
  showMessage(`Undone: ${volume.name}.`);
}

// A correction is ignored while actions are pending, because it would apply to a volume that is not yet displayed.
const createCorrectionHandler = (correction) => () =>
  pendingActionCount || enqueueAction(() => correctSelectedVolume(correction));
const ACTIONS_BY_KEY = {
  a: ["Accept", createCorrectionHandler(null)],
  ...Object.fromEntries(
    PHASES.map((phase, index) => [index + 1, [capitalizeText(phase), createCorrectionHandler(phase)]]),
  ),
  x: ["Exclude", createCorrectionHandler("exclude")],
  z: ["Undo", () => enqueueAction(undoCorrection)],
  p: ["Previous", () => enqueueAction(() => moveSelection(-1))],
  n: ["Next", () => enqueueAction(() => moveSelection(1))],
};

function handleKeyDown(event) {
  if (event.target === findElement("#words")) return event.key === "Enter" && event.target.blur();
  if (event.ctrlKey || event.metaKey || event.altKey || event.target === findElement("#shown")) return;
  const [, action] = ACTIONS_BY_KEY[event.key.toLowerCase()] ?? [];
  if (action && !event.repeat) action();
  else viewer.handleKeyDown(event);
}

function createActionButton(key) {
  const [label, action] = ACTIONS_BY_KEY[key];
  return createElement("button", { onclick: action }, createElement("kbd", {}, key), ` ${label}`);
}

findElement("#actions").append(...[..."a1234xzpn"].map(createActionButton));
document.addEventListener("keydown", handleKeyDown);
findElement("#more").onclick = () => enqueueAction(loadNextPage);
findElement("#shown").onchange = (event) => (event.target.blur(), enqueueAction(applyFilter));
let debounceTimer;
findElement("#words").oninput = () => {
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(() => enqueueAction(applyFilter), SEARCH_DEBOUNCE_MS);
};
enqueueAction(() => Promise.all([showCounts(), applyFilter()]));
