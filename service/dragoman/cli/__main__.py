"""The entry point of `python -m dragoman.cli`."""

from dragoman.cli.main import main

raise SystemExit(main())
