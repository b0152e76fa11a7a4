// Converts text and theme values to the form that Plotly accepts.

/** Escapes user data, because Plotly parses tags and entities in every label, name and tooltip. */
export const escapeChartText = (text) =>
  text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`).replaceAll("\n", "<br>");

/** Returns the value of the CSS variable `name`, or `name` itself if there is no such variable. */
export const resolveCssVariable = (name) =>
  getComputedStyle(document.body).getPropertyValue(name) || name;
