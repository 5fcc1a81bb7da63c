import { app } from "../../scripts/app.js";
import { ALWAYS_SHOWN, addFold } from "./fold.js";
import { showResults } from "./runs.js";
import { addText } from "./text.js";

// Nodes that show their text from the start, with what stands there until then. Any other shows it once it has one.
const PLACEHOLDERS = {
  QuenchOptimize: "Run the workflow to see what is chosen, and why.",
  QuenchReport: "Run the workflow to see what really ran.",
  QuenchCompare: "Run the workflow to see how far the two models differ.",
};

const isOurs = (nodeData) => nodeData?.category === "Quench";

app.registerExtension({
  name: "Quench",
  nodeCreated(node) {
    if (!isOurs(node.constructor.nodeData)) return;
    addFold(node);
    addText(node, PLACEHOLDERS[node.comfyClass]);
  },
  onNodeOutputsUpdated: showResults, // the frontend has made the nodes anew: an undo, or a return to their tab
  setup() {
    app.ui.settings.addEventListener(`${ALWAYS_SHOWN}.change`, () => app.canvas.setDirty(true, true));
  },
});
