"""The number formats that weights are stored in."""
