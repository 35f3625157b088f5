"""What is particular to transformers and PEFT: their families, calls and files."""
