"""The rows of local files, one format to a module."""
