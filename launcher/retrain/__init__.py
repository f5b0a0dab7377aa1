"""Scheduled retraining: deciding whether to start a series' next run, and notifying people."""
