// <ct-study>: displays a study's volumes side by side at the same z position. It makes no API requests.

import { VolumeCard } from "./card.js";
import { createElement, createStylesheetLink } from "./dom.js";

const WHEEL_PIXELS_PER_SLICE = 40;
const OVERLAY_LABELS = { regions: "Measured regions", heat: "What the model looked at", none: "Plain" };

const isUnclassified = (volume) => ["skipped", "error"].includes(volume.status);

class StudyViewer extends HTMLElement {
  cards = [];
  selectedCard = null;
  positionMm = null; // the z position from which every image, caption and control is rendered
  overlayName = "regions";
  #wheelDeltaPixels = 0;

  constructor() {
    super();
    const sliderLabel = "Position, from the feet to the head";
    this.slider = createElement("input", { type: "range", step: "any", ariaLabel: sliderLabel });
    this.slider.oninput = () => this.setPosition(this.slider.valueAsNumber);
    this.overlaySelect = createElement("select", { ariaLabel: "Overlay", onchange: () => this.#handleOverlayChange() });
    this.overlaySelect.append(
      ...Object.entries(OVERLAY_LABELS).map(([value, text]) => createElement("option", { value }, text)),
    );
    this.controls = createElement("div.controls", { hidden: true }, "Feet", this.slider, "Head", this.overlaySelect);
    this.grid = createElement("div.volumes");
    this.attachShadow({ mode: "open" }).append(createStylesheetLink("viewer.css"), this.controls, this.grid);
    this.shadowRoot.addEventListener(
      "keydown",
      (event) => event.target !== this.overlaySelect && this.handleKeyDown(event),
    );
  }

  /**
   * Display `volumes`, with the skipped and failed ones last, and select the one with `selectedId` or else the first.
   * `getImages(volume)` returns the volume's images, a promise of them, or a falsy value if it has none.
   */
  showVolumes(volumes, getImages, selectedId, firstCardNumber = 1) {
    this.positionMm = null;
    const sortedVolumes = volumes.toSorted((a, b) => isUnclassified(a) - isUnclassified(b));
    this.cards = sortedVolumes.map((volume, index) => this.#createCard(volume, firstCardNumber + index));
    this.grid.replaceChildren(...this.cards.map((card) => card.node));
    this.selectCard(this.cards.find((card) => card.volume.id === selectedId) ?? this.cards[0]);
    // Request the selected card's images first, so that they load first and determine the initial position.
    for (const card of new Set([this.selectedCard, ...this.cards])) {
      const images = card && getImages(card.volume);
      if (images) card.loadImages(images).then(() => this.cards.includes(card) && this.#handleImagesLoaded(card));
    }
    this.#renderSlices();
  }

  /** Update the details of the displayed `volumes`, without changing their images or the position. */
  updateDetails(volumes) {
    for (const volume of volumes) this.cards.find((card) => card.volume.id === volume.id)?.updateDetails(volume);
  }

  selectCard(card) {
    this.selectedCard = card;
    for (const otherCard of this.cards) otherCard.node.ariaCurrent = String(otherCard === card);
  }

  /** Scroll all cards to the z position `positionMm`. */
  setPosition(positionMm) {
    this.positionMm = positionMm;
    this.hasUserScrolled = true;
    this.#renderSlices();
  }

  /** Scroll by `sliceOffset` slices of `card`, up to its first or last slice. A positive offset is toward the head. */
  scrollSlices(card, sliceOffset) {
    if (!card) return;
    const sliceIndex = card.findNearestSliceIndex(this.positionMm) + sliceOffset;
    const slice = card.slices[Math.min(Math.max(sliceIndex, 0), card.slices.length - 1)];
    if (slice) this.setPosition(slice.z);
  }

  /** Scroll on the up, down and page keys, and change the selected card on the left and right keys. */
  handleKeyDown(event) {
    const sliceOffset = { ArrowUp: 1, ArrowDown: -1, PageUp: 5, PageDown: -5 }[event.key];
    const cardOffset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.defaultPrevented || !(sliceOffset || cardOffset)) return;
    event.preventDefault();
    if (sliceOffset) this.scrollSlices(this.selectedCard, sliceOffset);
    else this.selectCard(this.cards[this.cards.indexOf(this.selectedCard) + cardOffset] ?? this.selectedCard);
  }

  #createCard(volume, cardNumber) {
    const card = new VolumeCard(volume, cardNumber, (positionMm) => this.setPosition(positionMm));
    card.node.addEventListener("focusin", () => this.selectCard(card));
    card.node.addEventListener("click", () => this.selectCard(card));
    card.imagePanel.addEventListener("wheel", (event) => this.#handleWheel(event, card), { passive: false });
    return card;
  }

  #handleWheel(event, card) {
    event.preventDefault();
    // Accumulate the deltas, because a mouse sends a few large ones and a touchpad many small ones.
    const isPixelDelta = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL;
    this.#wheelDeltaPixels += isPixelDelta ? event.deltaY : event.deltaY * WHEEL_PIXELS_PER_SLICE;
    if (Math.abs(this.#wheelDeltaPixels) < WHEEL_PIXELS_PER_SLICE) return;
    this.scrollSlices(card, -Math.sign(this.#wheelDeltaPixels));
    this.#wheelDeltaPixels = 0;
  }

  /** Set the initial position to the slice with the most measured organs, or else to the middle slice. */
  #handleImagesLoaded(card) {
    if (this.positionMm === null) this.hasUserScrolled = false;
    if (card.slices.length && (this.positionMm === null || (card === this.selectedCard && !this.hasUserScrolled))) {
      const middleSlice = card.slices[Math.floor(card.slices.length / 2)];
      const chooseSlice = (best, slice) => ((slice.organs ?? 0) > (best.organs ?? 0) ? slice : best);
      this.positionMm = card.slices.reduce(chooseSlice, middleSlice).z;
    }
    this.#renderSlices();
  }

  #handleOverlayChange() {
    this.overlayName = this.overlaySelect.value;
    const peakSlice = this.overlayName === "heat" && this.selectedCard?.slices.find((slice) => slice.heat);
    this.setPosition(peakSlice ? peakSlice.z : this.positionMm);
  }

  #renderSlices() {
    const slices = this.cards.flatMap((card) => card.slices);
    this.controls.hidden = !slices.length;
    this.overlaySelect.hidden = !slices.some((slice) => slice.regions || slice.heat);
    if (!slices.length) return;
    const zValues = slices.map((slice) => slice.z);
    Object.assign(this.slider, { min: Math.min(...zValues), max: Math.max(...zValues), value: this.positionMm });
    for (const card of this.cards) card.renderSlice(this.positionMm, this.overlayName);
  }
}

customElements.define("ct-study", StudyViewer);
