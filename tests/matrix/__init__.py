"""The correctness matrix: which operators pass, on which dialect and target, going by the results of tests."""
