"""Networks in torch, in batches across posts. It may import `runtime.network`."""
