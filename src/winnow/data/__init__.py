"""From a dataset spec to token files."""
