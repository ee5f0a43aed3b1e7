"""Networks. Nothing here knows about training, files or plots."""
