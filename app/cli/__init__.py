"""The command line. Commands parse and print. They may import any package, once they run."""
