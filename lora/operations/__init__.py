"""The verbs. Each file is one function that a node and a command call."""
