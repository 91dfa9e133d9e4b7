"""Read the config keys from files and the command line, and check them."""
