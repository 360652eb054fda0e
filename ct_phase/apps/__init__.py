"""The review page, the Space, and their shared viewer."""
