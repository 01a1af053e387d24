"""Caption files and audio, from the user's files to padded examples."""
