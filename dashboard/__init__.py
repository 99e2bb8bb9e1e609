"""Records benchmark runs, compares them, and turns them into a static site."""
