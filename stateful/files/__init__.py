"""Files on disk: compact files, checkpoints, other people's weight files, atomic writes, and earlier pickles."""
