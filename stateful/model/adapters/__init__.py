"""Models that PEFT has given adapters. Only ``lora.py`` imports PEFT, and it is imported only when it is needed."""
