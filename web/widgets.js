import { app } from "../../scripts/app.js";

/** Keeps a widget out of saved values, which go by position, and out of the parameters that a subgraph offers. */
export function asNoInput(widget, node) {
  widget.serialize = widget.options.serialize = false;
  return Object.defineProperty(widget, "computedDisabled", { get: () => node.graph !== app.canvas.graph, set() {} });
}
