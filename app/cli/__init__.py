"""The command line. Commands parse and print; heavy imports wait until one runs."""
