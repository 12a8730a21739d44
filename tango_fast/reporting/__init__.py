"""What a run reports: metrics, health warnings, trackers and the HTML report."""
