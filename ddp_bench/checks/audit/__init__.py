"""The audit. Each rank gathers evidence (`collect` and the `read_*` modules, which need torch), and
`judge` and the `judge_*` modules, which do not, turn all ranks' evidence into findings."""
