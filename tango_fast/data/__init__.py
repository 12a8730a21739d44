"""From files and data sets to problems."""
