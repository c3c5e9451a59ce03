"""The decoded cache: images, video frames and audio that a node has decoded once, kept in memory.

An entry's key is a hash of the encoded bytes and the decoder's arguments, so a hit gives exactly
what the decoder would have given. `node` makes one `store` for all the ranks of a node, and
`serving` puts it behind the decoders of a process.

To serve another decoder, write a module with a function `hooks()`, as `soundfile` does, and add it
to `serving._DECODERS`.
"""
