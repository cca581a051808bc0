"""Language identification: of each sentence, and of a request whose source language is "auto"."""
