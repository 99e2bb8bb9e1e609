"""One problem, solved by each step from unfused attention to the sm90 kernel."""
