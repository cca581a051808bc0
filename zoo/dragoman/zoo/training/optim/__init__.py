"""The optimizers: Muon and AdamW."""
