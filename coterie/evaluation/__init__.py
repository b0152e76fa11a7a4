"""Metrics, baselines, drift detection and the publishing gate."""
