"""Generated from proto/tpud/v1 by scripts/generate-stubs."""
