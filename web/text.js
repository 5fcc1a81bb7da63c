// Shows the text that a node returns on the node itself. It holds model names and errors, and a saved one comes from
// whoever made the workflow, so it only ever goes into `textContent`.
import { app } from "../../scripts/app.js";
import { CHART_STYLE, chart, table } from "./chart.js";
import { amend } from "./undo.js";
import { asNoInput } from "./widgets.js";

const PROPERTY = "quench_text";
const CHART = "quench_chart";
const OLD = "From an earlier run:";
const WIDTH = 420;
const WITH_TABLE = { width: 600, most: 760 };
const LAID_OUT = 50; // a panel is narrower only while it is hidden or has no place yet
const HEIGHT = { least: 70, most: 440, spare: 32 }; // spare: the padding, and a line for OLD

const style = document.createElement("style");
style.textContent = `
.quench-text { box-sizing: border-box; contain: size; overflow: auto; padding: 6px 8px; border-radius: 6px;
  cursor: text; user-select: text; font: 12px/1.45 sans-serif; color: var(--input-text);
  background: var(--comfy-input-bg); }
.lg-node .quench-text { min-height: var(--quench-height); }
.quench-text > div { min-height: 0.6em; padding-left: 2em; text-indent: -2em; white-space: pre-wrap;
  overflow-wrap: anywhere; }
.quench-text > .quench-aside { color: var(--descrip-text); font-style: italic; }
${CHART_STYLE}`;
document.head.append(style);

function line(text, className = "") {
  return Object.assign(document.createElement("div"), { textContent: text, className });
}

/** The lines of a text. Those that start with a bar are a table, and the chart of `data` stands above it. */
function content(text, data) {
  const lines = text ? text.split("\n") : [];
  const [first, last] = [lines.findIndex(isRow), lines.findLastIndex(isRow) + 1];
  const plain = (part) => part.map((each) => line(each));
  if (first < 0) return plain(lines);
  return [...plain(lines.slice(0, first)), ...chart(data ?? {}), table(lines.slice(first, last)), ...plain(lines.slice(last))];
}

const isRow = (text) => text.startsWith("| ");

let panels = 0;

/** `flags.quench_text_height` is the room that the text gets. It is unset until a new text has been in view. */
function createPanel(node) {
  const panel = Object.assign(document.createElement("div"), { className: "quench-text", tabIndex: 0 });
  panel.dataset.captureWheel = "true";
  const most = () => (panel.querySelector("table") ? WITH_TABLE : HEIGHT).most;
  const height = () => Math.min(Math.max(node.flags.quench_text_height || 0, HEIGHT.least), most());
  const getMinHeight = () => {
    if (app.canvas.resizing_node === node) node.flags.quench_text_height = HEIGHT.least;
    return height() + 2 * widget.margin;
  };
  // After an undo Nodes 2.0 keeps the element of the node before, unless the widget's type differs.
  const widget = node.addDOMWidget(PROPERTY, `quenchText${panels++}`, panel, { hideInPanel: true, getMinHeight });
  asNoInput(widget, node);
  node.setSize([Math.max(node.size[0], WIDTH), Math.max(node.size[1], node.computeSize()[1])]);

  const fit = () => {
    const lines = [...panel.querySelectorAll(":scope > :not(.quench-aside)")];
    if (!node.flags.quench_text_height && lines.length && panel.clientWidth > LAID_OUT) {
      if (panel.querySelector("table") && node.size[0] < WITH_TABLE.width && !node.collapsed)
        return node.setSize([WITH_TABLE.width, node.size[1]]); // the wider panel is then measured
      const last = lines.at(-1);
      const needed = last.offsetTop + last.offsetHeight - lines[0].offsetTop + HEIGHT.spare;
      // Nodes 2.0 forgets the width of a collapsed node. The wider panel is then measured again.
      if (needed > HEIGHT.most && node.size[0] < WIDTH) return node.setSize([WIDTH, node.size[1]]);
      node.flags.quench_text_height = needed;
      node.expandToFitContent();
      node.setDirtyCanvas(true, true);
      amend(node);
    }
    panel.style.setProperty("--quench-height", `${height()}px`);
  };
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(panel); // as when it comes into view
  return (text, aside, data) => {
    panel.replaceChildren(...(aside ? [line(aside, "quench-aside")] : []), ...content(text, data));
    fit();
  };
}

/** With a placeholder the panel is there from the start, and its text is saved with the workflow. */
export function addText(node, placeholder) {
  let write = placeholder && createPanel(node);
  let shown = {};
  if (write) write("", placeholder);

  node.showQuenchText = (text, old = false, data = undefined) => {
    if (text === shown.text && old === shown.old) return; // which keeps what the user has selected
    if (text !== (shown.text ?? node.properties[PROPERTY])) delete node.flags.quench_text_height;
    if (placeholder) node.properties[PROPERTY] = text;
    if (placeholder && data) node.properties[CHART] = data;
    else delete node.properties[CHART];
    shown = { text, old };
    (write ||= createPanel(node))(text, old && OLD, data);
    amend(node);
  };
  const { onConfigure } = node;
  node.onConfigure = (...args) => {
    onConfigure?.apply(node, args);
    const saved = node.properties[PROPERTY];
    if (placeholder && typeof saved === "string") node.showQuenchText(saved, true, node.properties[CHART]);
  };
}
