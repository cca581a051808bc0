"""The Score RPC: the probability of given translations, by forced decoding."""
