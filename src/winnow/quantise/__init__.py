"""Store a checkpoint's matrices in fewer bits. `formats` is the table, and `containers` assemble the files."""
