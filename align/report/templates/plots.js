const AXIS = { gridcolor: "#eef0f2", zeroline: false, automargin: true, fixedrange: true };
const PLOT_TEMPLATE = { layout: {
  font: { family: "system-ui, sans-serif", size: 12, color: "#3c4149" },
  margin: { l: 55, r: 15, t: 15, b: 45 },
  showlegend: false,
  dragmode: false,
  legend: { orientation: "h", yanchor: "bottom", y: 1 },
  xaxis: AXIS,
  yaxis: AXIS,
} };

// `decorate` may change its copy of a plot before it is drawn.
function drawPlots(group, decorate = () => {}) {
  structuredClone(PLOTS[group]).forEach((plot, index) => {
    decorate(plot);
    const layout = { ...plot.layout, template: PLOT_TEMPLATE };
    Plotly.react($(`#${group}`).children[index], plot.data, layout, { displayModeBar: false, responsive: true });
  });
}

for (const group of Object.keys(PLOTS)) if (group !== "front") drawPlots(group); // selection.js draws the front
