"""The commands beside the workflow. Each imports torch only once its arguments are known to be good."""
