"""Split a graph along one mesh axis: the rules, their propagation, and the graph of one rank."""
