// Shows the text that a node returns on the node itself. It holds model names and errors, and a saved one comes from
// whoever made the workflow, so it only ever goes into `textContent`.
const PROPERTY = "quench_text";
const WIDTH = 420;
const HEIGHT = { least: 90, most: 440 };

const style = document.createElement("style");
style.textContent = `
.quench-text { box-sizing: border-box; overflow: auto; padding: 6px 8px; border-radius: 6px; cursor: text;
  user-select: text; font: 12px/1.45 sans-serif; color: var(--input-text); background: var(--comfy-input-bg); }
.quench-text > div { min-height: 0.6em; padding-left: 2em; text-indent: -2em; white-space: pre-wrap;
  overflow-wrap: anywhere; }
.quench-text > .quench-aside { color: var(--descrip-text); font-style: italic; }
`;
document.head.append(style);

function line(text, className = "") {
  return Object.assign(document.createElement("div"), { textContent: text, className });
}

function createPanel(node) {
  const panel = Object.assign(document.createElement("div"), { className: "quench-text", tabIndex: 0 });
  panel.dataset.captureWheel = "true";
  // Last and never saved, as a workflow holds its values by position.
  const options = { serialize: false, hideInPanel: true, getMinHeight: () => HEIGHT.least };
  node.addDOMWidget(PROPERTY, "quenchText", panel, options).serialize = false;
  node.setSize([Math.max(node.size[0], WIDTH), Math.max(node.size[1], node.computeSize()[1])]);
  return panel;
}

function growToFit(node, panel) {
  const missing = Math.min(panel.scrollHeight, HEIGHT.most) - panel.clientHeight;
  if (missing > 0) node.setSize([node.size[0], node.size[1] + missing]);
  node.setDirtyCanvas(true, true);
}

/** With a placeholder the panel is there from the start, and its text is saved with the workflow. */
export function addText(node, placeholder) {
  let panel = placeholder && createPanel(node);
  const show = (text, aside) => {
    const lines = text ? text.split("\n").map((each) => line(each)) : [];
    panel.replaceChildren(...(aside ? [line(aside, "quench-aside")] : []), ...lines);
  };
  if (panel) show("", placeholder);

  const { onExecuted, onConfigure } = node;
  node.onExecuted = (output) => {
    onExecuted?.call(node, output);
    if (!output?.text) return;
    const text = [output.text].flat().join("\n\n");
    panel ||= createPanel(node);
    if (placeholder) node.properties[PROPERTY] = text;
    show(text);
    requestAnimationFrame(() => growToFit(node, panel));
  };
  node.onConfigure = (...args) => {
    onConfigure?.apply(node, args);
    const saved = node.properties[PROPERTY];
    if (placeholder && typeof saved === "string") show(saved, "From the last run:");
  };
}
