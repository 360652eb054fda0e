// The viewer's card for one volume.

import { createOrganChart, createScoreBars, createSupportChart } from "./charts.js";
import { capitalizeText, createElement, formatPercent } from "./dom.js";

/** A volume's slice at the study's current position, with its predicted phase and the evidence for that phase. */
export class VolumeCard {
  slices = [];

  /** `cardNumber` is displayed in the heading. `setPosition(positionMm)` scrolls the study. */
  constructor(volume, cardNumber, setPosition) {
    this.cardNumber = cardNumber;
    this.setPosition = setPosition;
    this.imagePanel = createElement("div.picture");
    this.caption = createElement("figcaption");
    this.header = createElement("header");
    this.detailsPanel = createElement("div.words");
    this.supportPanel = createElement("div.words");
    this.figure = createElement("figure", { hidden: true }, this.imagePanel, this.caption);
    const children = [this.header, this.figure, this.detailsPanel, this.supportPanel];
    this.node = createElement("section.volume", { tabIndex: 0 }, ...children);
    this.updateDetails(volume);
  }

  /** Render the header, text and charts of `volume`. The images are not changed. */
  updateDetails(volume) {
    this.volume = volume;
    this.node.style.setProperty("--phase", volume.colour ?? "#94a3b8");
    const statusBadge = volume.decision
      ? createElement("span.status.decided", {}, volume.decision === "exclude" ? "excluded" : `${volume.decision} ✓`)
      : createElement(`span.status.${volume.status}`, {}, volume.status);
    const name = createElement("p.detail", { title: volume.name }, volume.name);
    this.header.replaceChildren(createElement("h3", {}, `${this.cardNumber}. ${volume.phase}`), statusBadge, name);
    const stage = volume.stage && createElement("b", {}, `${capitalizeText(volume.stage)}. `);
    const details = createElement(
      "div",
      {},
      volume.concerns.map((text) => createElement("p.concern", {}, `${capitalizeText(text)}.`)),
      volume.evidence && createElement("p.evidence", {}, stage, volume.evidence),
      volume.details.map((text) => createElement("p.detail", {}, capitalizeText(text))),
      createScoreBars(volume.scores),
      createOrganChart(volume.organs, volume.label),
    );
    this.detailsPanel.replaceChildren(details);
  }

  /** Load `images`, which is `{slices, total}` or a promise of it. A rejection is displayed on the card. */
  async loadImages(images) {
    this.figure.hidden = false;
    this.imagePanel.replaceChildren("Reading…");
    try {
      ({ slices: this.slices, total: this.totalSliceCount } = await images);
      this.supportPanel.replaceChildren(createSupportChart(this.slices, this.setPosition) ?? "");
    } catch (error) {
      this.imagePanel.replaceChildren(capitalizeText(error.message));
    }
  }

  /** Return the index of the slice that is nearest to `positionMm`. */
  findNearestSliceIndex(positionMm) {
    const distancesMm = this.slices.map((slice) => Math.abs(slice.z - positionMm));
    return distancesMm.indexOf(Math.min(...distancesMm));
  }

  /** Render the slice that is nearest to `positionMm`, with the overlay `overlayName` if that slice has it. */
  renderSlice(positionMm, overlayName) {
    if (!this.slices.length) return;
    const slice = this.slices[this.findNearestSliceIndex(positionMm)];
    const spacingMm = (this.slices.at(-1).z - this.slices[0].z) / this.slices.length;
    const isOutside = positionMm < this.slices[0].z - spacingMm || positionMm > this.slices.at(-1).z + spacingMm;
    const imageProperties = { src: slice.image, alt: "Axial slice", decoding: "sync", draggable: false };
    const image = createElement("img.slice", imageProperties);
    this.imagePanel.replaceChildren(image, slice[overlayName] ? createOverlay(slice[overlayName]) : "");
    this.imagePanel.classList.toggle("outside", isOutside);
    const isSubset = this.slices.length < this.totalSliceCount;
    const subsetNote = isSubset ? `. Shows ${this.slices.length} of its ${this.totalSliceCount} slices` : "";
    this.caption.textContent = isOutside ? "It does not reach this level" : capitalizeText(slice.caption) + subsetNote;
  }
}

function createOverlay({ image, ...bounds }) {
  const style = Object.fromEntries(Object.entries(bounds).map(([name, fraction]) => [name, formatPercent(fraction)]));
  return createElement("img.overlay", { src: image, alt: "", style, draggable: false });
}
