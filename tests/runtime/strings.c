/* Feeds the model of test_strings.py good strings, and then every arrangement of a few offsets over a few bytes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "relay_onnx.h"

static RelayOnnxTensor outputs[4];

static int run(RelayOnnxModel *model, const int64_t *offsets, int64_t count, const char *bytes, int64_t size) {
  int64_t shape[] = {count, 1};
  char *exact = memcpy(malloc((size_t)size + !size), bytes, (size_t)size);
  RelayOnnxTensor inputs[] = {{offsets, (size_t)count * sizeof *offsets, 2, shape}, {exact, (size_t)size, 1, &size}};
  int status = relay_onnx_run(model, inputs, outputs);
  free(exact);
  return status;
}

int main(int argc, char **argv) {
  RelayOnnxModel *model = argc > 1 ? relay_onnx_create(argv[1], 1) : NULL;
  const char bytes[] = "caf\xc3\xa9\0\0tea";
  if (!model || run(model, (int64_t[]){0, 6, 7}, 3, bytes, sizeof bytes) != 0) return 1;
  for (int i = 0; i < 3; i++) puts((const char *)outputs[1].data + ((const int64_t *)outputs[0].data)[i]);

  const int64_t places[] = {INT64_MIN, -1, 0, 1, 2, 3, 4, 5, INT64_MAX};
  const int count = sizeof places / sizeof *places;
  for (int i = 0; i < count * count * 5; i++) {
    int64_t offsets[] = {places[i % count], places[i / count % count]};
    int size = i / count / count;
    if (run(model, offsets, 2, "a\0b", size) == 0) printf("took %d %d of %d\n", (int)offsets[0], (int)offsets[1], size);
  }
  puts(relay_onnx_last_error());
  if (run(model, (int64_t[]){0}, 1, "caf\xc3", 5) != 0) puts(relay_onnx_last_error());
  relay_onnx_destroy(model);
  return 0;
}
