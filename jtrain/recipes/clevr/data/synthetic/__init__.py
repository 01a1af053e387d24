"""Random scenes, their images and questions about them, from which the demo data is made."""
