# To use the model in a program of your own, compile SOURCES into it.
ifeq ($(origin CC),default)
CC = @CC@
endif
CFLAGS ?= -O2 -Wall -Wextra

# The compiler finds its assembler and linker through PATH, and zig its cache through HOME.
export PATH ?= /usr/local/bin:/usr/bin:/bin
export HOME ?= $(CURDIR)

SOURCES = relay_onnx.c system.c
LDLIBS += @LDLIBS@

example: example.c $(SOURCES) $(wildcard *.h)
	$(CC) -std=c11 $(CPPFLAGS) $(CFLAGS) example.c $(SOURCES) $(LDFLAGS) $(LDLIBS) -o example@EXE@

clean:
	rm -f example@EXE@

.PHONY: clean
