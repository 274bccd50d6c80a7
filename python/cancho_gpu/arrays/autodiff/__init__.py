"""Automatic differentiation: it reads a piece of the graph, and adds nodes for its derivative."""
