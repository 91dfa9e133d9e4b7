"""Parse a dataset spec, and find and index the rows of each source."""
