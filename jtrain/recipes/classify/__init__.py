"""Image classification: findings, classes, or several raters' votes."""
