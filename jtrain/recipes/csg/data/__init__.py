"""Programs and voxel shapes: their files, their preprocessing and the built-in demo data."""
