"""The tables of figures in the README and the manual, made from run files."""
