"""One module per subcommand of `rtb`, with its options and its control flow."""
