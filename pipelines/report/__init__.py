"""What people read of a build: its scorecard, and report.html."""
