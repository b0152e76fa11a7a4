// Loads HTML fragments from the server into their containers.

import { sendRequest } from "./api.js";
import { drawChart } from "./charts.js";
import { readFields, RequiredFieldError } from "./fields.js";
import { createElement, createErrorNotice, navigateTo, showToast } from "./page.js";

const POLL_INTERVAL_MS = 1000;
const DEBOUNCE_MS = 300;
const latestCallIds = new WeakMap();

/**
 * Draws the charts under `root`, and sets up its fragment containers. `data-fragment` is the route
 * of a container. `data-inputs` is the id of the element whose fields are sent, and `data-trigger`
 * is the event on that element that reloads the fragment. Containers in `excluded` are skipped.
 */
export function initializeContent(root, excluded) {
  root.querySelectorAll(".chart").forEach(drawChart);
  for (const container of root.querySelectorAll("[data-fragment]")) {
    if (excluded?.contains(container)) continue;
    const { inputs, trigger } = container.dataset;
    const reload = (delayMs) => loadFragment(container, () => fetchFragment(container), delayMs);
    document.getElementById(inputs)?.addEventListener(trigger, (event) => {
      event.preventDefault();
      reload(event.type === "input" ? DEBOUNCE_MS : 0);
    });
    if (container.querySelector("[data-poll]")) schedulePoll(container);
    else if (container.querySelector(".loading")) reload();
  }
}

/**
 * Calls `fetchHtml` after `delayMs`, and shows its result or its error in `container`.
 * A later call for the same container supersedes this one.
 */
export async function loadFragment(container, fetchHtml, delayMs = 0) {
  const callId = Symbol();
  latestCallIds.set(container, callId);
  container.ariaBusy = "true";
  await new Promise((resolve) => setTimeout(resolve, delayMs));
  if (latestCallIds.get(container) !== callId) return;
  const result = await fetchHtml().catch((error) => error);
  if (latestCallIds.get(container) !== callId) return;
  if (result instanceof RequiredFieldError) {
    const textContent = container.dataset.placeholder;
    container.replaceChildren(
      textContent ? createElement("p", { className: "empty-message", textContent }) : "",
    );
  } else if (result instanceof Error) container.replaceChildren(createErrorNotice(result));
  else insertFragment(container, result);
  container.ariaBusy = "false";
}

/**
 * Shows the result of the request or job of the element `source`, as `navigateTo` does. Navigation
 * would discard the upload form and abort its upload, so the page around it is replaced instead.
 */
export async function showResult(source, path, toast) {
  const upload = document.querySelector("#upload");
  if (!upload || source.closest(".account") || (path && !upload.hasChildNodes()))
    return navigateTo(path, toast);
  const html = await sendRequest(`GET ${location.pathname}`).catch(() => "");
  const newDocument = new DOMParser().parseFromString(html, "text/html");
  const newCard = newDocument.querySelector("#upload")?.parentElement;
  if (upload.contains(source)) {
    upload.replaceChildren(); // Its file is being imported, and the progress is at the top.
    scrollTo(0, 0);
  }
  if (newCard) replaceSiblings(upload.parentElement, newCard);
  else if (!upload.hasChildNodes()) return navigateTo(path, toast);
  else showToast("This page is out of date. Reload it to see the changes.");
  if (toast) showToast(toast);
}

/** Replaces the siblings of `element` with those of `newElement`. `element` keeps its focus. */
function replaceSiblings(element, newElement) {
  for (const sibling of [...element.parentElement.children])
    if (sibling !== element) sibling.remove();
  const children = [...newElement.parentElement.children];
  const index = children.indexOf(newElement);
  element.before(...children.slice(0, index));
  element.after(...children.slice(index + 1));
  initializeContent(element.parentElement, element);
  if (document.activeElement === document.body)
    document.querySelector("h1").focus({ preventScroll: true });
}

async function fetchFragment({ dataset: { fragment: route, inputs } }) {
  if (!inputs) return sendRequest(route);
  const fields = await readFields(document.getElementById(inputs));
  return route.startsWith("GET")
    ? sendRequest(`${route}?${new URLSearchParams(fields)}`)
    : sendRequest(route, fields);
}

function insertFragment(container, html) {
  if (!container.isConnected) return;
  const { activeElement } = document;
  const focusedLabel = container.contains(activeElement) && activeElement.ariaLabel;
  container.innerHTML = html.trim();
  // The focused control was replaced, so move the focus to the control with the same label.
  if (focusedLabel) container.querySelector(`[aria-label="${CSS.escape(focusedLabel)}"]`)?.focus();
  if (container.querySelector("[data-expand-options]"))
    container.parentElement.querySelector("details").open = true;
  const finishedJob = container.querySelector("[data-final-status]")?.dataset;
  if (finishedJob) {
    const hasSucceeded = finishedJob.finalStatus === "succeeded";
    showResult(container, hasSucceeded ? container.dataset.redirect : "", finishedJob.toast);
  } else if (container.querySelector("[data-poll]")) schedulePoll(container);
  initializeContent(container);
}

/** A failed request is retried, because a job continues after the server restarts. */
function schedulePoll(container) {
  const pollFragment = () =>
    sendRequest(container.dataset.fragment).then(
      (html) => insertFragment(container, html),
      () => container.isConnected && schedulePoll(container),
    );
  setTimeout(pollFragment, POLL_INTERVAL_MS);
}
