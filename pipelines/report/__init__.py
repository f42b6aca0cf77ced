"""This package presents a build to people: the scorecard, the CI summary and report.html."""
