"""The commands of the command line, one file each. The steps that their start-up shares are in startup/."""
