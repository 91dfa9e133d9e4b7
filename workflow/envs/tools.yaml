# Read only with --software-deployment-method conda. It has no Python, so scripts run in Snakemake's, beside Winnow.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - bubblewrap
