"""What `gzero learn` gains, and how fast it is. Each module is a command."""
