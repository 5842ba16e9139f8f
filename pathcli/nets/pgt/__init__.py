"""The Prompt-based Grouping Transformer (Huang et al., MICCAI 2023)."""
