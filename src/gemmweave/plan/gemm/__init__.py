"""Plans for the gemm kernel: `plan` derives every number from a few choices, and `search` lists those."""
