"""Speed and memory, compared with peers and with hardware limits: `make bench`."""
