# What `make run` adds to config.yaml, and `winnow init` writes: the best method, on a general mix that needs no download.
dataset: python-stdlib:6,self-generated:6
seq_len: 512
probe_tokens: 1024
method: [reap, reconstruct+refit]
