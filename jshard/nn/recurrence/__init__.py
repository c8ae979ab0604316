"""Token mixers that keep a state of fixed size: linear attention and the short convolution."""
