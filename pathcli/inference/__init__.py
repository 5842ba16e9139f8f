"""Model folders, predictors and devices."""
