// The client for the review server's API. A failed request rejects with an Error whose message is for the user.

const MAX_CACHED_VOLUMES = 40;
const imageCache = new Map(); // promises by volume id, least recently used first

async function fetchJson(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("ct-phase review has stopped; start it again");
  });
  const body = await response.json().catch(() => {
    throw new Error("the server failed; see its terminal"); // also a truncated body with status 200
  });
  if (!response.ok) throw new Error(body.problem);
  return body;
}

/** Fetch the record counts by status and by phase, and the review progress. */
export const fetchCounts = () => fetchJson("counts");

/** Fetch one page of rows. `query` has `shown` (the row filter), `words` (the search text) and `after` (an index). */
export const fetchRows = (query) => fetchJson(`rows?${new URLSearchParams(query)}`);

/** Fetch the volumes that are displayed together with the volume `id`. */
export const fetchStudy = (id) => fetchJson(`studies/${encodeURIComponent(id)}`);

/** Save `correction` (a phase, "exclude", or null to remove it) for the volume `id`. Resolves to the progress. */
export const putCorrection = (id, correction) =>
  fetchJson(`decisions/${encodeURIComponent(id)}`, { method: "PUT", body: JSON.stringify({ decision: correction }) });

/** Return a promise of a volume's images from an LRU cache, or null if its `status` is not "ok" or "review". */
export function fetchImages({ id, status }) {
  if (status !== "ok" && status !== "review") return null;
  const promise = imageCache.get(id) ?? fetchJson(`pictures/${encodeURIComponent(id)}`);
  promise.catch(() => imageCache.delete(id));
  imageCache.delete(id);
  imageCache.set(id, promise);
  if (imageCache.size > MAX_CACHED_VOLUMES) imageCache.delete(imageCache.keys().next().value);
  return promise;
}
