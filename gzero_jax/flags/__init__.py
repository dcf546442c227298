"""The command line: how a flag is declared, how flag files read, and how both become a config."""
