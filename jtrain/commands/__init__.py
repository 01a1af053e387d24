"""The commands `compare`, `import`, `pack`, `preview` and `show`. `jtrain.main` parses their arguments."""
