"""The optimisers: the paper's controller, and `stabilize`."""
