"""Read the rows of local files, with one module for each format."""
