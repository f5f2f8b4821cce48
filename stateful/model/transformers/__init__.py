"""All that regrow knows of Transformers. Its classes are known by name, so only ``pretrained`` imports it."""
