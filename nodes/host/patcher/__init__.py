"""The patcher of a quantized MODEL, its layers, and how adapters and other nodes' patches come through to them."""
