"""Reading a table of numbers, and turning its rows into examples."""
