// Draws the Plotly figures in `data-figure` attributes. The first figure loads Plotly.

import { escapeChartText, resolveCssVariable } from "./chart-values.js";
import { createElement, createErrorNotice } from "./page.js";

let plotlyPromise;

/** Draws the figure of the element `chart`, and resizes the figure whenever the element resizes. */
export function drawChart(chart) {
  const { data, layout, config } = JSON.parse(chart.dataset.figure, reviveFigureValue);
  let plotPromise;
  const drawOrResize = async () => {
    await loadPlotly();
    const size = { width: chart.clientWidth, height: chart.clientHeight };
    if (!size.width || !size.height) return; // Plotly throws if either dimension is 0.
    if (plotPromise) return plotPromise.then(() => Plotly.relayout(chart, size));
    const options = { displayModeBar: false, showTips: false, ...config };
    await (plotPromise = Plotly.newPlot(chart, data, { ...layout, ...size }, options));
    if (chart.closest(".map")) {
      const { initializeMap } = await import("./map.js");
      await initializeMap(chart);
    }
    chart.ariaBusy = "false";
  };
  const showError = (error) => chart.replaceWith(createErrorNotice(error));
  new ResizeObserver(() => drawOrResize().catch(showError)).observe(chart);
}

function loadPlotly() {
  return (plotlyPromise ??= new Promise((onload, reject) => {
    const onerror = () => reject(new Error("The chart library could not be loaded"));
    document.head.append(createElement("script", { src: "dashboard/plotly.js", onload, onerror }));
  }));
}

/** A JSON.parse reviver that escapes user data, and resolves CSS variables in colours and fonts. */
function reviveFigureValue(key, value) {
  const convertWith = (convert) => (Array.isArray(value) ? value.map(convert) : convert(value));
  if (key === "name" || key === "hovertext") return convertWith(escapeChartText);
  return /color|family/.test(key) ? convertWith(resolveCssVariable) : value;
}
