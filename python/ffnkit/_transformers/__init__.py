"""What is particular to transformers. Importing this does not import it."""
