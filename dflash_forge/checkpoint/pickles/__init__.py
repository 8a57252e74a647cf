"""What trainers save with torch. These modules are imported only once such a file is met."""
