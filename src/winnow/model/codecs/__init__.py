"""The codecs: the number formats that weights are stored in. Each reads its own, and a `GridCodec` writes it too."""
