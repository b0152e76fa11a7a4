"""Compares Coterie with other implementations (peers) and with baselines."""
