"""The interface between the core and a recipe, and the checks that a recipe follows it. Start at `recipe`."""
