import { app } from "../../scripts/app.js";
import { addFold } from "./fold.js";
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
});
