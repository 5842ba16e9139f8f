"""Training and scoring i-ViT, on regions that have one label each."""
