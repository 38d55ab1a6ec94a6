"""Libraries of format 1: a module of TVM's with a note, which needs TVM's runtime. TVM's own builds still have it."""
