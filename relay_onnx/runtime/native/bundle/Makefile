# To use the model in a program of your own, compile SOURCES into it and link it with TVM_LIBS.
ifeq ($(origin CC),default)
CC = @CC@
endif
CFLAGS ?= -O2 -Wall -Wextra

# The compiler finds its assembler and linker through PATH.
export PATH ?= /usr/local/bin:/usr/bin:/bin

SOURCES = relay_onnx.c system.c
# Nothing here names a symbol of libtvm_runtime: it registers its functions as it is loaded.
TVM_LIBS = -Llib -Wl,--no-as-needed -ltvm_ffi -ltvm_runtime -Wl,-rpath,'$$ORIGIN/lib'

example: example.c $(SOURCES) $(wildcard *.h)
	$(CC) -std=c11 -Iinclude $(CPPFLAGS) $(CFLAGS) example.c $(SOURCES) $(LDFLAGS) $(TVM_LIBS) -o $@

clean:
	rm -f example

.PHONY: clean
