"""Host-side data: sources, batch plans, buckets, images, text files and vocabularies."""
