"""The workflow's stages. Each describes its inputs, settings and needs, and calls the library to make its output.

Every subclass of `Stage` in this package is found by `catalog`. Importing a stage must not import torch.
"""
