"""From a graph to a frozen Plan: which kernels, and every number in them. Needs no GPU."""
