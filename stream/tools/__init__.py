"""What operators and platforms run beside the workers. It may import any room."""
