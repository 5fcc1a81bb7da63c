// Folds a node's advanced inputs on the classic canvas, which draws them all. Nodes 2.0 folds them by itself, and
// both keep the state in `node.showAdvanced`.
import { app } from "../../scripts/app.js";

export function addFold(node) {
  const advanced = (node.widgets ?? []).filter((widget) => widget.options?.advanced);
  if (!advanced.length) return;
  const defaults = new Map(advanced.map((widget) => [widget, widget.value]));
  const changed = new Set(); // they stay in view until the next fold, so that none vanishes while it is edited
  const alwaysShown = () => app.extensionManager.setting.get("Comfy.Node.AlwaysShowAdvancedWidgets");

  const isFolded = (widget) => {
    if (widget === button) return alwaysShown() || LiteGraph.vueNodesMode;
    if (!defaults.has(widget) || node.showAdvanced || alwaysShown()) return false;
    if (widget.value !== defaults.get(widget) || node.getSlotFromWidget(widget)?.link != null) changed.add(widget);
    return !changed.has(widget);
  };
  const fit = () => node.setSize([node.size[0], node.computeSize()[1]]);
  const toggle = () => {
    const before = node.computeSize()[1];
    node.showAdvanced = !node.showAdvanced;
    changed.clear();
    node.setSize([node.size[0], node.size[1] + node.computeSize()[1] - before]);
    node.setDirtyCanvas(true, true);
  };

  // Last and never saved, as a workflow holds its values by position.
  const button = node.addWidget("button", "quench_fold", null, toggle, { serialize: false, canvasOnly: true });
  button.serialize = false;
  button.tooltip = "An input that you have changed or connected stays in view.";
  Object.defineProperty(button, "label", {
    get: () => (node.showAdvanced ? "▴ Hide advanced inputs" : "▾ Show advanced inputs"),
    set() {},
  });

  const { isWidgetVisible, getLayoutWidgets, onConfigure } = node;
  node.isWidgetVisible = (widget) => isWidgetVisible.call(node, widget) && !isFolded(widget);
  node.getLayoutWidgets = () => {
    for (const widget of advanced.filter(isFolded)) widget.y = button.y; // its socket would be left outside the node
    return getLayoutWidgets.call(node).filter((widget) => !isFolded(widget));
  };
  node.onConfigure = (...args) => {
    onConfigure?.apply(node, args);
    // A workflow saved without this extension has room for every input.
    if (!node.getLayoutWidgets().some((widget) => widget.computeLayoutSize) && !node.collapsed) fit();
  };
  fit();
}
