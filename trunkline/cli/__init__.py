"""The `trunkline` command, with one module or package for each subcommand."""
