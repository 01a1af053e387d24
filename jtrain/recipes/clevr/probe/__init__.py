"""Finds scenes on which a trained model answers in a chosen way, as Bayes-TrEx does (Booth et al., 2020)."""
