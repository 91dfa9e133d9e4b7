# What `make run` adds to config.yaml: the best method beside the default, on a small general mix that needs no download.
dataset: python-stdlib:4,self-generated:4
heldout: python-stdlib:2,self-generated:2
seq_len: 512
probe_tokens: 512
method: [reap, reconstruct+refit]
