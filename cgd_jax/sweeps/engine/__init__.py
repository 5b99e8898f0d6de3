"""How the cells of a grid are tiled, compiled, shared out and saved."""
