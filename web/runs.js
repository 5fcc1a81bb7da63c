// Hands each node the text of its workflow's runs. `app.nodeOutputs` cannot: it does not say which run an output is
// from, and gives those of a workflow in another tab to whichever open node has the same ID.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { openTracker, whenLoaded } from "./undo.js";

const jobs = new Map(); // by ID: the `tracker` of the workflow that queued it, and its `prompt`
const results = new WeakMap(); // by tracker, then by execution ID, with the newest last
let queued;

const { queuePrompt } = api;
api.queuePrompt = function (number, data, ...rest) {
  const job = { tracker: openTracker(), prompt: data.output };
  const answer = queuePrompt.call(this, number, data, ...rest);
  queued = answer.then(({ prompt_id }) => jobs.set(prompt_id, job)).catch(() => {}); // the caller has the error
  return answer;
};

/** All that the result of a node depends on. */
function upstream(prompt, id) {
  const ids = new Set([id]);
  const links = (each) => Object.values(prompt[each]?.inputs ?? {}).filter(Array.isArray);
  for (const each of ids) for (const [source] of links(each)) ids.add(source);
  return JSON.stringify([...ids].map((each) => prompt[each]?.inputs));
}

function on(event, update) {
  api.addEventListener(event, async ({ detail }) => {
    await queued; // a job can start before the page learns its ID
    const { tracker = openTracker(), prompt = {} } = jobs.get(detail.prompt_id) ?? {}; // or was queued before a reload
    if (!results.has(tracker)) results.set(tracker, new Map());
    update(results.get(tracker), detail, prompt);
    whenLoaded(showResults);
  });
}

on("execution_start", (known) => known.forEach((result) => (result.old = true)));
on("execution_cached", (known, { nodes }, prompt) => {
  for (const [id, result] of known) if (nodes.includes(id) && result.inputs === upstream(prompt, id)) result.old = false;
});
on("executed", (known, { node: id, output }, prompt) => {
  if (!output?.text) return;
  known.delete(id);
  const shown = { text: [output.text].flat().join("\n\n"), chart: output.quench_chart?.[0] };
  known.set(id, { ...shown, type: prompt[id]?.class_type, inputs: upstream(prompt, id) });
});
for (const end of ["execution_success", "execution_error", "execution_interrupted"])
  on(end, (_, { prompt_id }) => jobs.delete(prompt_id));

export function showResults() {
  const newest = new Map(); // a node runs once for each use of its subgraph
  for (const [id, result] of results.get(openTracker()) ?? []) {
    const node = id.split(":").reduce((outer, part) => outer?.subgraph?.getNodeById(part), { subgraph: app.rootGraph });
    if (node?.showQuenchText && node.type === (result.type ?? node.type)) newest.set(node, result);
  }
  newest.forEach(({ text, old, chart }, node) => node.showQuenchText(text, old, chart));
}
