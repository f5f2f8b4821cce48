"""What regrow reads and writes outside a ``state_dict``: compact files, atomic writes, and earlier pickles."""
