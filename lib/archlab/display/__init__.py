"""How results look: the theme, plots, tables, cards and exports. Nothing here trains or judges."""
