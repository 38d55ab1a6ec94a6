"""What the operators on strings are made of: automata, case and numerals."""
