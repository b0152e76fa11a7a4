"""Models that score items for users and users for items."""
