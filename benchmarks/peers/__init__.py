"""What jtrain is timed against. Those that import torch run in an environment of their own."""
