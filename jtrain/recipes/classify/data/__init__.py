"""Reading labelled images from CSV files, class folders and TFDS, and turning them into examples."""
