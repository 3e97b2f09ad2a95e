"""The lifecycle of a rollout, written once for every store: open, ingest, seal, retire. No HTTP."""
