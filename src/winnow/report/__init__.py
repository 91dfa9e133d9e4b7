"""The tables and the page in the results folder."""
