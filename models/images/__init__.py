"""Files and their pictures: decoding within limits, and PDQ. It may import `runtime`."""
