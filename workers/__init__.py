"""Schedules, claims and runs jobs: under Celery, in the server's threads, or in the foreground."""
