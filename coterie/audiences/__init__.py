"""Audiences, which are frozen lists of users: selection, export and comparison with a holdout."""
