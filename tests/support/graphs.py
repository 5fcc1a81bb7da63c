"""A torch.compile backend that counts graphs and builds nothing."""

import torch

BACKEND = "quench_counting"
graphs = []


@torch._dynamo.register_backend(name=BACKEND)
def _counting(module, example_inputs, **options):
    graphs.append(module)
    return module.forward


def start_counting():
    torch._dynamo.reset()
    graphs.clear()


def calls(graph, op):
    return sum(str(node.target).startswith(op) for node in graph.graph.nodes)
