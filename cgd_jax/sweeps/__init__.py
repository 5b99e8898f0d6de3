"""Trajectories, grids of runs, their outcomes, and results on disk."""
