// DOM and formatting helpers. Strings are always inserted as text nodes, so a header value cannot inject markup.

/**
 * Create an element, as in `createElement("p.note", {title: "…"}, "text", child)`.
 * `selector` is a tag name with optional classes. Falsy `children` other than 0 are omitted.
 */
export function createElement(selector, properties = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const { style = {}, ...otherProperties } = properties;
  const node = Object.assign(document.createElement(tagName), otherProperties);
  node.classList.add(...classNames);
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

/** Create a `<link>` to the stylesheet `fileName`, which is relative to this module. */
export const createStylesheetLink = (fileName) =>
  createElement("link", { rel: "stylesheet", href: new URL(fileName, import.meta.url) });

/** Format `fraction` as a CSS percentage: 0.5 becomes "50%". */
export const formatPercent = (fraction) => `${100 * fraction}%`;

/** Return the non-empty `text` with its first character in upper case. */
export const capitalizeText = (text) => text[0].toUpperCase() + text.slice(1);
