"""The converters, one module to an operator family. The registry imports every module here."""
