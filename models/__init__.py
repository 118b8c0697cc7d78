"""Bytes to verdict: decoding, OCR, encoders, the gate, MemeTAG, policy and bundles."""
