"""Turn a dataset spec into token files."""
