"""Start the server that runs a model, and talk to it."""
