"""Running a network: on a CPU, in 8 bits, or in `gpu`. It imports no other room."""
