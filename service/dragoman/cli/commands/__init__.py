"""One module per subcommand, registered in `dragoman.cli.main.COMMANDS_BY_NAME`.

Each defines `add_arguments(parser)` and `run(options)`, which returns an exit status or None for 0.
"""
