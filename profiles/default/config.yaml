# Snakemake reads this on every run.
cores: all
rerun-triggers: [mtime]  # paths carry fingerprints, so nothing else may redo hours of work
nolock: true  # Winnow takes a lock that a killed run does not leave behind
ignore-incomplete: true  # an output appears only when it is whole, even if its run was killed
keep-going: true  # one failed evaluation leaves the other results
scheduler: greedy
quiet: [rules, host]
