"""Tools for a graph that is being traced: queries, patches and sums over replicas."""
