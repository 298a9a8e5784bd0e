"""Graph to graph, for a GPU. `pipeline` has the order."""
