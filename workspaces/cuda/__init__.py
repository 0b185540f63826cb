"""Workspaces on a GPU, through CuPy."""
