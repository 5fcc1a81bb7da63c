// Folds a node's advanced inputs on the classic canvas, which has no button for it. Nodes 2.0 folds them by
// itself, and both keep the state in `node.showAdvanced`.
import { app } from "../../scripts/app.js";
import { amend } from "./undo.js";
import { asNoInput } from "./widgets.js";

export const ALWAYS_SHOWN = "Comfy.Node.AlwaysShowAdvancedWidgets";

export function addFold(node) {
  const advanced = (node.widgets ?? []).filter((widget) => widget.options?.advanced);
  if (!advanced.length) return;
  const defaults = new Map(advanced.map((widget) => [widget, widget.value]));
  const changed = new Set(); // they stay in view until the next fold, so that none vanishes while it is edited
  const alwaysShown = () => app.extensionManager.setting.get(ALWAYS_SHOWN);

  const isFolded = (widget) => {
    if (widget === button) return alwaysShown() || LiteGraph.vueNodesMode;
    if (!defaults.has(widget) || node.showAdvanced || alwaysShown()) return false;
    if (widget.value !== defaults.get(widget) || node.getSlotFromWidget(widget)?.link != null) changed.add(widget);
    return !changed.has(widget);
  };
  const toggle = () => {
    node.showAdvanced = !node.showAdvanced;
    changed.clear();
    node.setDirtyCanvas(true, true);
  };
  const button = asNoInput(node.addWidget("button", "quench_fold", null, toggle, { canvasOnly: true }), node);
  button.tooltip = "An input that you have changed or connected stays in view.";
  Object.defineProperty(button, "label", {
    get: () => (node.showAdvanced ? "▴ Hide advanced inputs" : "▾ Show advanced inputs"),
    set() {},
  });

  // `flags.quench_fold_height` is the part of the node's height that these rows take. The rest is the user's.
  const rowHeight = (widget) => (widget.computeLayoutSize?.(node).minHeight ?? LiteGraph.NODE_WIDGET_HEIGHT) + 4;
  const rowsHeight = () => [...advanced, button].reduce((sum, each) => sum + (isFolded(each) ? 0 : rowHeight(each)), 0);
  const follow = () => {
    const growth = rowsHeight() - node.flags.quench_fold_height;
    if (growth === 0) return;
    node.flags.quench_fold_height = rowsHeight();
    if (!LiteGraph.vueNodesMode) node.setSize([node.size[0], Math.max(node.size[1] + growth, node.computeSize()[1])]);
    node.setDirtyCanvas(true, true);
    amend(node);
  };
  const fit = () => node.setSize([node.size[0], node.computeSize()[1]]);

  const { arrange, findInputByType, getLayoutWidgets, onConfigure } = node;
  // Newer frontends would hide a changed input too, so they are asked as if the node were unfolded.
  const unfolded = new Proxy(node, { get: (_, key) => key === "showAdvanced" || node[key] });
  for (const name of ["isWidgetVisible", "isWidgetRowVisible"].filter((each) => node[each])) {
    const theirs = node[name];
    node[name] = (widget) => theirs.call(defaults.has(widget) ? unfolded : node, widget) && !isFolded(widget);
  }
  node.getLayoutWidgets = () => getLayoutWidgets.call(node).filter((widget) => !isFolded(widget));
  node.arrange = () => {
    follow();
    for (const widget of advanced.filter(isFolded)) widget.y = NaN; // so its socket is nowhere
    arrange.call(node);
  };
  // Where a link goes that is dropped on no socket.
  node.findInputByType = (type) => {
    const inputs = node.inputs.filter((input) => LiteGraph.vueNodesMode || !isFolded(node.getWidgetFromSlot(input)));
    const slot = findInputByType.call({ inputs, graph: node.graph }, type)?.slot;
    return slot && { slot, index: node.inputs.indexOf(slot) };
  };
  node.onConfigure = (saved) => {
    onConfigure?.call(node, saved);
    if (Number.isFinite(saved.flags?.quench_fold_height)) return follow();
    // A workflow saved without this extension has room for every input.
    node.flags.quench_fold_height = rowsHeight();
    if (!node.getLayoutWidgets().some((widget) => widget.computeLayoutSize) && !node.collapsed) fit();
  };
  node.flags.quench_fold_height = rowsHeight();
  fit();
}
