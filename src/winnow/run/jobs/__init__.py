"""Run one stage as a job: its devices, its log and its failure."""
