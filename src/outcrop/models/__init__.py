"""What a model computes: one file for each architecture in `text`, composed from the shared `blocks`."""
