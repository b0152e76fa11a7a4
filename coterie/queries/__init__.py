"""Queries about users, communities, items and the installation, with their API models."""
