"""The SPOOF paper's experiments, on any classifier."""
