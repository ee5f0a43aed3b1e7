"""What people see: the theme, plots, widgets, and the notebooks' surroundings."""
