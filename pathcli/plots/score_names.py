"""The headline scores of a training run, as tables, cards and plots name them."""

SCORE_NAMES = {
    "f_d": "F_d",
    "mean_f_c": "mean F_c",
    "dice": "Dice",
    "pq": "panoptic quality",
    "accuracy": "accuracy",
    "auc": "AUC",
}
