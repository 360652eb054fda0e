// The charts on a volume's card. They consist of HTML elements, so they remain readable at any width.

import { createElement, formatPercent } from "./dom.js";

const CHART_MAX_HU = 520;

/** Return one bar element for each entry of `scores`, whose `score` is between 0 and 1. */
export function createScoreBars(scores) {
  const createRow = ({ label, score, colour: color }) =>
    createElement(
      "div.score",
      {},
      createElement("span", {}, label),
      createElement(
        "span.track",
        {},
        createElement("i", { style: { width: formatPercent(score), background: color } }),
      ),
      createElement("span", {}, `${Math.round(100 * score)}%`),
    );
  return scores.map(createRow);
}

/**
 * Return a chart of each organ's HU over the reference range of each phase, or null if `organs` is empty.
 * The ranges of the phase `label` are highlighted.
 */
export function createOrganChart(organs, label) {
  if (!organs.length) return null;
  const convertHuToPercent = (hu) => formatPercent(Math.min(Math.max(hu / CHART_MAX_HU, 0), 1));
  const createRangeBar = ({ phase, low, high, colour: color }) =>
    createElement(phase === label ? "i.own" : "i", {
      title: `${phase}: usually ${low} to ${high} HU`,
      style: { "margin-left": convertHuToPercent(low), width: convertHuToPercent(high - low), background: color },
    });
  const createRow = ({ name, hu, colour: color, usual: referenceRanges }) =>
    createElement(
      "div.organ",
      {},
      createElement("span", {}, createElement("b.swatch", { style: { background: color } }), name),
      createElement(
        "span.ranges",
        {},
        referenceRanges.map(createRangeBar),
        hu !== null && createElement("b", { style: { left: convertHuToPercent(hu) } }),
      ),
      createElement("span", { title: hu === null ? "not surely found" : "" }, hu ?? "–"),
    );
  const title = createElement("h4", {}, "HU, and what is usual in each phase");
  return createElement("div.organs", {}, title, organs.map(createRow));
}

/**
 * Return a bar chart of each slice's support for the label, or null if none of `slices` has a `support` value.
 * Clicking a bar calls `setPosition` with the slice's z position in mm.
 */
export function createSupportChart(slices, setPosition) {
  const scoredSlices = slices.filter((slice) => "support" in slice);
  if (!scoredSlices.length) return null;
  const createBar = (slice) =>
    createElement(
      slice.support < 0 ? "button.against" : "button",
      { ariaLabel: slice.caption, title: slice.caption, onclick: () => setPosition(slice.z) },
      createElement("i", { style: { height: formatPercent(Math.abs(slice.support) / 2) } }),
    );
  const title = createElement("h4", {}, "Each slice alone, feet to head: for ↑ or against ↓");
  return createElement("div", {}, title, createElement("div.support", {}, scoredSlices.map(createBar)));
}
