# snakemake --profile profiles/slurm
# Fill in these three as your cluster needs. Memory, time and GPUs are derived from the model.
default-resources:
  # slurm_partition: gpu
  # slurm_account: my-project
  # gpu_model: h100
  tmpdir: system_tmpdir

executor: slurm
jobs: 32
cores: 32  # the most for one job
local-cores: 2  # downloads and the report run on the submitting host
retries: 2  # each with more memory and time, and from the progress that was saved
latency-wait: 60
slurm-status-command: squeue  # sacct needs an accounting database
slurm-init-seconds-before-status-checks: 10

# As in the default profile, which --workflow-profile replaces.
rerun-triggers: [mtime]
nolock: true
ignore-incomplete: true
keep-going: true
scheduler: greedy
quiet: [rules, host]
