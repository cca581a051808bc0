"""The `dragoman` command line. A subcommand's module is imported only when it is invoked."""
