"""Memory workspaces for NumPy."""
