"""Constructive solid geometry (CSG): given a shape as voxels, find a program that builds it from primitives."""
