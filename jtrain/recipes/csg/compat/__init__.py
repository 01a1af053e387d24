"""Formats of other tools: 3DCSGNet's checkpoints, and OpenSCAD source."""
