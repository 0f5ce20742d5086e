"""Plans for the chain kernel: `plan` derives every number from a few choices, and `search` ranks those."""
