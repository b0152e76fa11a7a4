"""Job handlers, and the job operations of the API and the command line."""
