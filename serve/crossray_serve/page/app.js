// The search page. Text from users and datasets only goes into textContent and attribute values, never into markup.

const PAGE_SIZE = 24;
const MAX_OFFSET = 1000;
const MAX_LISTED_LABELS = 200; // /v1/release lists no more, so a list of this length may be incomplete
const MAX_KEYWORD_CHARACTERS = 500;
const MAX_FILE_BYTES = 23 * 2 ** 20; // as base64, this is within the service's body limit
const getElement = (id) => document.getElementById(id);

let example = null; // the query by example: {item} or {image, name}
let displayedRelease = null; // the name of the release that returned the displayed hits
let displayedQuery = null; // the query of the displayed hits, which the form may no longer show
let releaseDetails = null; // the last response of /v1/release
let latestSearchId = 0; // responses to earlier searches are discarded

/** Return a new `tag` element with `properties` and `children`. */
function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function showStatus(text, isError = false) {
  getElement("status").textContent = text;
  getElement("status").classList.toggle("error", isError);
}

/** POST `body` to `path`, or GET it without one, and return the JSON. On status 401, show the API key form. */
async function fetchJson(path, body) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The service cannot be reached. Is it running?");
  });
  getElement("key-form").hidden = response.status !== 401;
  if (response.status === 401) {
    getElement("key").focus();
    throw new Error(key ? "That API key is wrong." : "This service needs its API key.");
  }
  const content = await response.json().catch(() => null);
  if (!response.ok || !content) throw new Error(content?.error?.message ?? `The service returned status ${response.status}.`);
  return content;
}

// The release and its filters

const formatRelease = (release) => `${release.name}/${release.version}, snapshot ${release.snapshot}`;
const listFilterControls = () => [...getElement("filters").children];

/** Return the control for one filter condition: a select if there are `choices`, else an input. */
function createFilterControl(field, type, operator, choices) {
  const title = { gte: `${field} from`, lte: `${field} up to` }[operator] ?? field;
  const control = choices
    ? createElement("select", {}, new Option(`Any ${field}`, ""), ...choices.map((choice) => new Option(choice, choice)))
    : createElement("input", { type: type === "number" ? "number" : "text", step: "any", placeholder: title });
  control.ariaLabel = title;
  Object.assign(control.dataset, { field, type, operator, parameter: `${operator}.${field}` });
  return control;
}

/** Set a filter's value, and add it to a select that lacks it: a label that has left the index must still filter. */
function setFilterValue(control, value) {
  control.value = value;
  if (control.options && control.value !== value) control.add(new Option(value, value, false, true));
}

/** Replace the filter controls with those for `labels` and `attributes`, and keep their values. */
function renderFilters({ labels, attributes }) {
  const previousValues = new Map(listFilterControls().map((control) => [control.dataset.parameter, control.value]));
  const labelChoices = labels.length < MAX_LISTED_LABELS ? labels : null;
  getElement("filters").replaceChildren(
    ...(labels.length ? [createFilterControl("label", "text", "eq", labelChoices)] : []),
    ...Object.entries(attributes).flatMap(([field, type]) =>
      type === "number"
        ? [createFilterControl(field, type, "gte"), createFilterControl(field, type, "lte")]
        : [createFilterControl(field, type, "eq", type === "boolean" ? ["true", "false"] : null)],
    ),
  );
  for (const control of listFilterControls()) setFilterValue(control, previousValues.get(control.dataset.parameter) ?? "");
}

/** Fetch /v1/release, and show its filters, size, recall and promotion history. */
async function loadReleaseDetails() {
  const details = await fetchJson("v1/release");
  renderFilters(details);
  const recalls = Object.entries(details.mean_recall).map(([split, recall]) => `${recall.toFixed(1)} on ${split}`);
  const indexedAt = new Date(details.indexed_as_of * 1000).toLocaleString();
  const headline = [formatRelease(details.release), ...recalls.slice(-1).map((text) => `mean recall ${text}`)];
  getElement("release").textContent = headline.join(" · ");
  getElement("statistics").textContent =
    `${details.items.toLocaleString()} items, as of ${indexedAt}. ` +
    (recalls.length ? `Mean recall ${recalls.join(", ")}.` : "Its recall has not been measured.");
  getElement("history").replaceChildren(
    ...details.history.toReversed().map(({ when, version, action, gain }) => {
      const cells = [new Date(when).toLocaleString(), version, action, gain == null ? "" : gain.toFixed(1)];
      return createElement("tr", {}, ...cells.map((cell) => createElement("td", { textContent: cell })));
    }),
  );
  getElement("release-details").hidden = false;
  releaseDetails = details;
}

// The query, and its representation in the URL

const getTarget = () => getElement("search").elements.target.value;

/** Return the search request that the form describes, or null if it has no text and no example. */
function buildQuery() {
  const text = getElement("query-text").value.trim();
  const exampleTerm = example && (example.image ? { image: example.image } : { item: example.item });
  const terms = [exampleTerm, text && { text }].filter(Boolean);
  if (!terms.length) return null;
  const filter = Object.create(null);
  for (const { value, dataset } of listFilterControls().filter((control) => control.value !== "")) {
    const typedValue = dataset.type === "text" ? value : dataset.type === "number" ? Number(value) : value === "true";
    filter[dataset.field] = { ...filter[dataset.field], [dataset.operator]: typedValue };
  }
  const keywords = getElement("exact").checked && text ? { keywords: text.slice(0, MAX_KEYWORD_CHARACTERS) } : {};
  return { mix: terms, target: getTarget(), filter, ...keywords };
}

function writeQueryToUrl() {
  const parameters = [
    ["q", getElement("query-text").value.trim()],
    ["item", example?.item],
    ["target", getTarget() === "text" && "text"],
    ["exact", getElement("exact").checked && "1"],
    ...listFilterControls().map((control) => [control.dataset.parameter, control.value]),
  ];
  const queryString = `?${new URLSearchParams(parameters.filter(([, value]) => value))}`;
  if (queryString !== (location.search || "?")) history.pushState(null, "", queryString);
}

function readQueryFromUrl() {
  const parameters = new URLSearchParams(location.search);
  getElement("query-text").value = parameters.get("q") ?? "";
  getElement("search").elements.target.value = parameters.get("target") === "text" ? "text" : "image";
  getElement("exact").checked = parameters.has("exact");
  for (const control of listFilterControls()) setFilterValue(control, parameters.get(control.dataset.parameter) ?? "");
  setExample(parameters.has("item") ? { item: parameters.get("item") } : null);
}

/** Set the item or image to search by, or clear it with null. `previewUrl` is shown next to its name. */
function setExample(newExample, previewUrl = newExample?.image) {
  example = newExample;
  getElement("example").hidden = !example;
  getElement("example-name").textContent = example ? `Like ${example.name ?? example.item}` : "";
  getElement("example-image").hidden = !previewUrl;
  if (previewUrl) getElement("example-image").src = previewUrl;
}

// Results

function createHitCard(hit) {
  const thumbnailUrl = hit.thumbnail && `.${hit.thumbnail}`;
  const attributes = Object.entries(hit.attributes).filter(([, value]) => value !== null);
  const details = [hit.score.toFixed(3), hit.label, hit.id, ...attributes.map((pair) => pair.join(" "))];
  const similarButton = createElement("button", { type: "button", textContent: "More like this" });
  similarButton.ariaLabel = `More like this: ${hit.id}`;
  similarButton.addEventListener("click", () => {
    setExample({ item: hit.id }, thumbnailUrl);
    getElement("query-text").value = "";
    getElement("clear-example").focus();
    submitQuery();
  });
  return createElement(
    "li",
    {},
    ...(thumbnailUrl ? [createElement("img", { src: thumbnailUrl, alt: hit.text ? "" : hit.id, loading: "lazy" })] : []),
    createElement("p", { textContent: hit.text ?? "", title: hit.text ?? "", dir: "auto" }),
    createElement("small", { textContent: details.filter(Boolean).join(" · ") }),
    similarButton,
  );
}

/** Search for the form's query and show the first page. With an `offset`, append a page of the displayed query. */
async function loadHits(offset = 0) {
  if (!offset) displayedQuery = buildQuery();
  const searchId = ++latestSearchId;
  const hitList = getElement("hits");
  getElement("more").hidden = !offset;
  if (!displayedQuery) {
    hitList.replaceChildren();
    hitList.ariaBusy = "false";
    return showStatus(`Search ${releaseDetails.items.toLocaleString()} items by text, by an image, or by both.`);
  }
  hitList.ariaBusy = "true";
  showStatus("Searching…");
  try {
    const startTime = performance.now();
    const { release, hits } = await fetchJson("v1/search", { ...displayedQuery, k: PAGE_SIZE, offset });
    if (searchId !== latestSearchId) return;
    // Two releases rank differently, so start again at the first page.
    if (offset && formatRelease(release) !== displayedRelease) return await loadHits();
    displayedRelease = formatRelease(release);
    const cards = hits.map(createHitCard);
    hitList.classList.toggle("texts", displayedQuery.target === "text");
    hitList[offset ? "append" : "replaceChildren"](...cards);
    if (offset) cards[0]?.querySelector("button").focus();
    const hitCount = hitList.children.length;
    getElement("more").hidden = hits.length < PAGE_SIZE || hitCount > MAX_OFFSET;
    const hasFilter = Object.keys(displayedQuery.filter).length > 0;
    const emptyMessage = hasFilter ? "Nothing passes these filters." : `This index has no ${displayedQuery.target}s.`;
    const milliseconds = Math.round(performance.now() - startTime);
    showStatus(hitCount ? `${hitCount} results from ${displayedRelease}, in ${milliseconds} ms` : emptyMessage);
    if (displayedRelease !== formatRelease(releaseDetails.release)) await loadReleaseDetails();
  } catch (error) {
    if (searchId !== latestSearchId) return;
    if (!offset) hitList.replaceChildren();
    showStatus(error.message, true);
  } finally {
    if (searchId === latestSearchId) hitList.ariaBusy = "false";
  }
}

function submitQuery() {
  writeQueryToUrl();
  return releaseDetails ? loadHits() : loadPage();
}

/** Load the release's details, and run the query in the URL. */
async function loadPage() {
  try {
    await loadReleaseDetails();
    readQueryFromUrl();
    await loadHits();
  } catch (error) {
    showStatus(error.message, true);
  }
}

function searchByFile(file) {
  if (!file) return;
  if (file.size > MAX_FILE_BYTES) return showStatus("That file is larger than 23 MiB.", true);
  const reader = new FileReader();
  reader.onerror = () => showStatus("That file cannot be read.", true);
  reader.onload = () => {
    setExample({ image: reader.result, name: file.name });
    submitQuery();
  };
  reader.readAsDataURL(file);
}

/** Call `handler` for each `type` event on `target`, instead of the browser's default action. */
function handleEvent(target, type, handler) {
  target.addEventListener(type, (event) => {
    event.preventDefault();
    handler(event);
  });
}

handleEvent(getElement("search"), "submit", submitQuery);
handleEvent(document.querySelector(".options"), "change", submitQuery);
handleEvent(getElement("more"), "click", () => loadHits(getElement("hits").children.length));
handleEvent(getElement("choose-file"), "click", () => getElement("file").click());
handleEvent(getElement("file"), "change", () => {
  searchByFile(getElement("file").files[0]);
  getElement("file").value = "";
});
handleEvent(getElement("clear-example"), "click", () => {
  setExample(null);
  getElement("query-text").focus();
  submitQuery();
});
handleEvent(getElement("example-image"), "error", () => (getElement("example-image").hidden = true));
handleEvent(getElement("key-form"), "submit", async () => {
  sessionStorage.setItem("key", getElement("key").value.trim());
  await loadPage();
  if (getElement("key-form").hidden) getElement("query-text").focus();
});
handleEvent(document, "dragover", () => document.body.classList.add("dragging"));
handleEvent(document, "dragleave", () => document.body.classList.remove("dragging"));
handleEvent(document, "drop", (event) => {
  document.body.classList.remove("dragging");
  searchByFile(event.dataTransfer.files[0]);
});
document.addEventListener("paste", (event) => searchByFile(event.clipboardData.files[0]));
handleEvent(window, "popstate", loadPage);
loadPage();
