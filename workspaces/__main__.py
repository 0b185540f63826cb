"""``python -m workspaces``, the same as the ``workspaces`` command."""

from .cli import main

if __name__ == "__main__":
    main()
