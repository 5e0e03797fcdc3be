"""One module for each command of `pipe`, each a plain function that returns a result.

Only the names in `__all__` are public, and there are none yet: use the command line and its JSON.
"""

__all__: list[str] = []
