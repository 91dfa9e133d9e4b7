"""Write the tables and the page in the results folder."""
