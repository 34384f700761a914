"""What each command does: check it, decide, and record facts. A command that is refused has recorded none."""
