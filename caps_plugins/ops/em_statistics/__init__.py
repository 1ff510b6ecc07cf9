"""The reductions over the votes in EM routing."""
