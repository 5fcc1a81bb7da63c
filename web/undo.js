// What Quench changes on a node by itself, a text or a height, is no edit: it must not become a step of undo.
import { app } from "../../scripts/app.js";

/** The frontend's record of the open workflow: one object for as long as its tab lives. */
export const openTracker = () => app.extensionManager.workflow.activeWorkflow?.changeTracker;

/** While a workflow loads, the graph on the canvas is not that of `openTracker()`. */
export function whenLoaded(action) {
  if (openTracker()?.constructor.isLoadingGraph) requestAnimationFrame(() => whenLoaded(action));
  else action();
}

const SETTLED = 8; // frames, by which Nodes 2.0 has measured a node that changed

/** Writes the node's looks into the current step of undo. */
export async function amend(node) {
  for (let frame = 0; frame < SETTLED; frame++) {
    await new Promise(requestAnimationFrame);
    whenLoaded(() => write(node));
  }
}

function write(node) {
  const state = openTracker()?.activeState;
  const graph = app.rootGraph.subgraphs.get(node.graph?.id) ?? app.rootGraph;
  if (!state || graph.getNodeById(node.id) !== node) return;
  const { id, size, flags, properties } = node.serialize();
  const saved = state.definitions?.subgraphs?.find((each) => each.id === graph.id) ?? state;
  Object.assign(saved.nodes.find((each) => each.id === id) ?? {}, { size, flags, properties });
}
