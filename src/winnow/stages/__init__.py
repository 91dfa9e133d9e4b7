"""The workflow's stages, a module each. `run/graph.py` connects them, and `base/` has what they share.

The Snakefile imports them all, so each imports torch only inside `make`.
"""
