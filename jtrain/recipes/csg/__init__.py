"""Constructive solid geometry: voxels in, a program out."""
