"""The `gearshift` command, one module per subcommand."""
