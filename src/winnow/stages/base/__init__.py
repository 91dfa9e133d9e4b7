"""What the stages share: their base classes, their host, and what a job is given."""
