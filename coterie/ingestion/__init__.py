"""Ingests events, items and traits from requests and files; undoes imports and erases users."""
