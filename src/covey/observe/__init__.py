"""What a run shows and stores: metrics, findings, the console, the run folder, the report and trackers."""
