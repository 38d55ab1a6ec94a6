# To use the model in a program of your own, compile SOURCES into it.
ifeq ($(origin CC),default)
CC = @CC@
endif
CFLAGS ?= -O2 -Wall -Wextra

# The compiler finds its assembler and linker through PATH.
export PATH ?= /usr/local/bin:/usr/bin:/bin

SOURCES = relay_onnx.c system.c
# This is a part of the C library itself from glibc 2.34 on.
LDLIBS += -ldl

example: example.c $(SOURCES) $(wildcard *.h)
	$(CC) -std=c11 $(CPPFLAGS) $(CFLAGS) example.c $(SOURCES) $(LDFLAGS) $(LDLIBS) -o $@

clean:
	rm -f example

.PHONY: clean
