"""Training in continuous time: the first paper's ODEs, and the central flow."""
