// Navigation, toasts and error notices, and the formatting of their text.

const TOAST_DURATION_MS = 6000;

/** Opens `path`, or reloads the page if `path` is empty. The new page shows `toast`, if given. */
export function navigateTo(path, toast) {
  if (toast) sessionStorage.toast = toast;
  if (path) location.assign(new URL(path, document.baseURI));
  else location.replace(location.href.split("#")[0]);
}

export const createElement = (tag, properties) =>
  Object.assign(document.createElement(tag), properties);

export function createErrorNotice({ message }) {
  const textContent = formatSentence(message);
  return createElement("div", { className: "notice error", role: "alert", textContent });
}

export function showToast(textContent) {
  const toast = createElement("p", { textContent });
  document.querySelector(".toasts").append(toast);
  setTimeout(() => toast.remove(), TOAST_DURATION_MS);
}

export const formatSentence = (text) =>
  text.replace(/^./, (initial) => initial.toUpperCase()).replace(/[^.!?]$/, "$&.");

/** Replaces each "{name}" or "{name|singular|plural}" in `template` with `values[name]`. */
export function fillTemplate(
  template = "",
  values,
  formatValue = (value) => value.toLocaleString("en"),
) {
  return template.replace(/{(\w+)(?:\|(\w+)\|(\w+))?}/g, (_, name, singular, plural) => {
    const noun = singular ? ` ${values[name] === 1 ? singular : plural}` : "";
    return formatValue(values[name]) + noun;
  });
}
