"""Lines that jtrain draws itself: the demo data, and lines rendered from fonts and text."""
