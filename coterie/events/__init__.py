"""Event schemas, validation and deduplication, and the parsing of request bodies into events."""
