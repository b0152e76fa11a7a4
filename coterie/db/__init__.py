"""Database tables and queries. No other package contains SQL."""
