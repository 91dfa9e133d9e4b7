# Snakemake reads this on every run.
cores: all
rerun-triggers: [mtime]  # paths carry fingerprints, so nothing else may redo hours of work
nolock: true  # Winnow takes its own, which a killed run does not leave behind
rerun-incomplete: true
keep-going: true  # one failed evaluation leaves the other results
scheduler: greedy
quiet: [rules, host]
