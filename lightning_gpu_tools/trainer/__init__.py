"""All that touches the Trainer: its loops, loaders, loggers and ranks."""
