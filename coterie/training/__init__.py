"""Trains the user encoder with torch: pair labelling, miners, losses, validation and export."""
