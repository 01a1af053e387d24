"""Image classification: multi-label findings, mutually exclusive classes, or the votes of several raters."""
