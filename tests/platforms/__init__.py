"""Models on other systems: under emulators, in Node and in a browser."""
