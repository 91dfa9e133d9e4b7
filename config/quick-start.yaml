# What `make run` adds to config.yaml: the best method beside the default, on a small general mix that needs no download.
dataset: python-stdlib:6,self-generated:6
seq_len: 512
probe_tokens: 1024
method: [reap, reconstruct+refit]
