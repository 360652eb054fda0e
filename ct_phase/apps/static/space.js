// <ct-space>: uploads the user's files and displays the results. A new selection aborts the previous request.

import { createElement, createStylesheetLink } from "./dom.js";
import "./viewer.js";

const resolveApiUrl = (path) => new URL(`../${path}`, import.meta.url);
const DOWNLOAD_LABELS = { csv: "CSV", jsonl: "JSON Lines" };

class SpaceApp extends HTMLElement {
  #request = null;

  constructor() {
    super();
    this.studies = createElement("div.studies");
    this.heading = createElement("h2");
    this.progress = createElement("progress", { hidden: true });
    this.message = createElement("p.message", { role: "status" });
    this.downloads = createElement("p.downloads");
    const maxSizeText = this.#getLimit("mb").toLocaleString("en");
    const dropZone = createElement(
      "div.choices",
      { ondragover: (event) => event.preventDefault(), ondrop: (event) => this.#handleDrop(event) },
      createElement("p", {}, `Drop a zip, DICOM files, a folder or a NIfTI here, up to ${maxSizeText} MB`),
      this.#createFilePicker("files", "Upload files", { multiple: true }),
      this.#createFilePicker("folder", "Upload a folder", { webkitdirectory: true }),
      createElement("button.primary", { onclick: () => this.#showExample() }, "Try a synthetic study"),
    );
    const resultElements = [this.heading, this.progress, this.message, this.studies, this.downloads];
    const results = createElement("div", { id: "results" }, ...resultElements);
    this.attachShadow({ mode: "open" }).append(createStylesheetLink("space.css"), dropZone, results);
  }

  #getLimit = (name) => Number(this.getAttribute(`max-${name}`));

  #createFilePicker(id, label, inputProperties) {
    const input = createElement("input", { type: "file", hidden: true, ...inputProperties });
    input.onchange = () => {
      this.#uploadFiles([...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
      input.value = ""; // so that selecting the same files again fires a change event
    };
    return createElement("span", { id }, input, createElement("button", { onclick: () => input.click() }, label));
  }

  async #handleDrop(event) {
    event.preventDefault();
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    this.#uploadFiles((await Promise.all(entries.map(collectFiles))).flat());
  }

  #showExample() {
    this.#resetResults("A synthetic study: a procedural phantom, not a patient");
    this.#sendRequest("GET", "example");
  }

  /** Upload `files`, an array of `[path, File]` pairs, as a manifest line followed by their contents. */
  #uploadFiles(files) {
    if (!files.length) return;
    const [firstRoot, ...otherRoots] = new Set(files.map(([path]) => path.split("/")[0]));
    this.#resetResults(otherRoots.length ? `${firstRoot} and ${otherRoots.length} more` : firstRoot);
    const totalBytes = files.reduce((sum, [, file]) => sum + file.size, 0);
    if (files.length > this.#getLimit("files") || totalBytes > this.#getLimit("mb") * 2 ** 20) {
      const limits = ["files", "mb"].map((name) => this.#getLimit(name).toLocaleString("en"));
      return this.#finishProgress(`That is too much: the limit is ${limits[0]} files and ${limits[1]} MB.`);
    }
    const manifest = JSON.stringify(files.map(([path, file]) => [path, file.size]));
    this.#sendRequest("POST", "classify", new Blob([`${manifest}\n`, ...files.map(([, file]) => file)]));
  }

  /** Abort the previous request, clear its results, and display `title` with a progress bar. */
  #resetResults(title) {
    this.#request?.abort();
    this.studies.replaceChildren();
    for (const link of this.downloads.children) URL.revokeObjectURL(link.href);
    this.downloads.replaceChildren();
    this.heading.textContent = title;
    this.message.classList.remove("problem");
    this.#showProgress("Reading…");
  }

  /** Display `text` and the progress bar, which is indeterminate if `fraction` is undefined. */
  #showProgress(text, fraction) {
    this.message.textContent = text;
    this.progress.hidden = false;
    if (fraction === undefined) this.progress.removeAttribute("value");
    else this.progress.value = fraction;
  }

  #finishProgress(errorMessage = "") {
    this.progress.hidden = true;
    this.message.textContent = errorMessage;
    this.message.classList.toggle("problem", Boolean(errorMessage));
  }

  #sendRequest(method, path, body) {
    const request = (this.#request = new XMLHttpRequest()); // fetch() does not report upload progress
    request.open(method, resolveApiUrl(path));
    request.responseType = "json";
    request.upload.onprogress = ({ loaded, total }) =>
      this.#showProgress(`Uploading: ${Math.floor((100 * loaded) / total)}%`, loaded / total);
    request.upload.onload = () => this.#showProgress("Uploaded. Reading the scans…");
    request.onerror = () => this.#finishProgress("The upload did not arrive. Check the connection, and try again.");
    request.onload = () => {
      if (request.status === 200) this.#showResults(request.response);
      else this.#finishProgress(request.response?.problem ?? "The server failed on this upload.");
    };
    request.send(body);
  }

  /** Display each study in a separate viewer, because the z positions of different patients are unrelated. */
  #showResults({ studies, downloads }) {
    this.#finishProgress();
    let firstCardNumber = 1;
    for (const volumes of studies) {
      const viewer = this.studies.appendChild(createElement("ct-study"));
      viewer.showVolumes(volumes, (volume) => volume.pictures, null, firstCardNumber);
      firstCardNumber += volumes.length;
    }
    const createDownloadLink = ([suffix, label]) => {
      const href = URL.createObjectURL(new Blob([downloads[suffix]]));
      return createElement("a", { download: `ct-phase.${suffix}`, href }, label);
    };
    this.downloads.append("Download the records:", ...Object.entries(DOWNLOAD_LABELS).map(createDownloadLink));
  }
}

/** Return the `[path, File]` pairs of the dropped file or directory `entry`, recursively. */
async function collectFiles(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((...callbacks) => entry.file(...callbacks))]];
  const reader = entry.createReader();
  const files = [];
  for (let batch; (batch = await new Promise((...callbacks) => reader.readEntries(...callbacks))).length; ) {
    files.push(...(await Promise.all(batch.map(collectFiles))).flat());
  }
  return files;
}

customElements.define("ct-space", SpaceApp);
