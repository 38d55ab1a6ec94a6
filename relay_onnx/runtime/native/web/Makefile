# Nothing needs building: `node example.mjs` runs the model, and so does index.html once this folder is served.
export PATH ?= /usr/local/bin:/usr/bin:/bin

example: example.mjs
	chmod +x example.mjs
	ln -sf example.mjs example

clean:
	rm -f example

.PHONY: clean
