"""One module per workflow stage: reads its artifacts, calls the library, stores the result."""
