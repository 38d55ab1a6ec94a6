/* Exercises relay_onnx.h. The arguments are a library of y = x[index], then files that must be refused. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "relay_onnx.h"

static void refuse(RelayOnnxModel *model, RelayOnnxTensor x, RelayOnnxTensor index) {
  RelayOnnxTensor y;
  assert(relay_onnx_run(model, (RelayOnnxTensor[]){x, index}, &y) == -1);
  puts(relay_onnx_last_error());
}

int main(int argc, char **argv) {
  RelayOnnxModel *model = relay_onnx_create(argv[1], 2), *other = relay_onnx_create(argv[1], 1);
  assert(model && other && relay_onnx_input_count(model) == 2 && relay_onnx_output_count(model) == 1);
  relay_onnx_destroy(other);
  const RelayOnnxPort *port = relay_onnx_input(model, 1);
  assert(!strcmp(port->name, "index") && !strcmp(port->dtype, "int64") && port->element_size == 8);
  assert(port->rank == 1 && port->shape[0] == -1 && !strcmp(port->dim_names[0], "n"));
  assert(!relay_onnx_input(model, 2) && !relay_onnx_output(model, -1));

  int64_t three[] = {3}, two[] = {2}, none[] = {0};
  RelayOnnxTensor x = {(float[]){10, 20, 30}, 12, 1, three}, index = {(int64_t[]){1, 2, 0}, 24, 1, three}, y;
  refuse(model, x, (RelayOnnxTensor){(int64_t[]){0, 3, 0}, 24, 1, three});
  refuse(model, x, (RelayOnnxTensor){index.data, 16, 1, two});
  refuse(model, (RelayOnnxTensor){x.data, 4, 0, NULL}, index);
  refuse(model, (RelayOnnxTensor){x.data, 8, 1, three}, index);
  refuse(model, (RelayOnnxTensor){NULL, 12, 1, three}, index);

  RelayOnnxTensor empty = {NULL, 0, 1, none};
  assert(relay_onnx_run(model, (RelayOnnxTensor[]){empty, empty}, &y) == 0 && y.size == 0 && y.shape[0] == 0);
  y = x;
  for (int step = 0; step < 100; step++) assert(relay_onnx_run(model, (RelayOnnxTensor[]){y, index}, &y) == 0);
  assert(y.size == 12 && y.rank == 1 && y.shape[0] == 3 && !memcmp(y.data, (float[]){20, 30, 10}, 12));
  relay_onnx_destroy(model);

  for (int position = 2; position < argc; position++) {
    assert(!relay_onnx_create(argv[position], 0));
    puts(relay_onnx_last_error());
  }
  relay_onnx_destroy(NULL);
  return 0;
}
