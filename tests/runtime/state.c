/* Exercises states. The library appends x to a log of two rows, and gives y = log[:, index]. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "relay_onnx.h"

static int append(RelayOnnxModel *model, RelayOnnxState *state, float top, float bottom, int64_t index, float *picked) {
  RelayOnnxTensor inputs[] = {{(float[]){top, bottom}, 8, 2, (int64_t[]){2, 1}}, {&index, 8, 0, NULL}}, y;
  int status = relay_onnx_run_with_state(model, state, inputs, &y);
  if (status == 0) memcpy(picked, y.data, y.size);
  return status;
}

static void refused(int status) {
  assert(status == -1);
  puts(relay_onnx_last_error());
}

/* Two threads on one model are a mistake, which a call refuses instead of damaging the model's memory. */
static void *copy_often(void *state) {
  for (int turn = 0; turn < 2000; turn++) {
    RelayOnnxState *copy = relay_onnx_state_copy(state);
    assert(copy || strstr(relay_onnx_last_error(), "another thread"));
    relay_onnx_state_destroy(copy);
  }
  return NULL;
}

int main(int argc, char **argv) {
  assert(argc == 2);
  RelayOnnxModel *model = relay_onnx_create(argv[1], 2), *other = relay_onnx_create(argv[1], 1);
  assert(relay_onnx_input_count(model) == 2 && relay_onnx_output_count(model) == 1);
  assert(!strcmp(relay_onnx_output(model, 0)->name, "y") && !relay_onnx_input(model, 2));
  const RelayOnnxPort *port = relay_onnx_state_port(model, 0);
  assert(relay_onnx_state_count(model) == 1 && !relay_onnx_state_port(model, 1));
  assert(!strcmp(port->name, "past") && port->shape[0] == 2 && !strcmp(port->dim_names[1], "length"));

  RelayOnnxState *state = relay_onnx_state_create(model);
  RelayOnnxTensor held;
  float y[2];
  assert(relay_onnx_state_get(state, 0, &held) == 0 && !held.data);
  for (int step = 0; step < 3000; step++) {
    assert(append(model, state, step, -step, step / 2, y) == 0 && y[0] == step / 2 && y[1] == -y[0]);
  }

  pthread_t thread;
  assert(pthread_create(&thread, NULL, copy_often, state) == 0);
  copy_often(state);
  pthread_join(thread, NULL);

  RelayOnnxState *copy = relay_onnx_state_copy(state);
  assert(relay_onnx_state_set(state, 0, &(RelayOnnxTensor){(float[]){1, 2, 3, 4}, 16, 2, (int64_t[]){2, 2}}) == 0);
  refused(append(model, state, 0, 0, 3, y));
  refused(append(other, state, 0, 0, 0, y));
  refused(relay_onnx_run(model, (RelayOnnxTensor[2]){0}, &held));
  refused(relay_onnx_state_set(state, 0, &(RelayOnnxTensor){y, 8, 2, (int64_t[]){1, 2}}));
  refused(relay_onnx_state_get(state, 1, &held));
  assert(append(model, state, 5, 6, 0, y) == 0 && y[0] == 1 && y[1] == 3);
  assert(append(model, copy, 7, 8, 2999, y) == 0 && y[0] == 2999);

  relay_onnx_destroy(model);
  relay_onnx_destroy(other);
  assert(relay_onnx_state_get(state, 0, &held) == 0 && held.rank == 2 && held.shape[1] == 3 && held.size == 24);
  assert(!memcmp(held.data, (float[]){1, 2, 5, 3, 4, 6}, 24));
  relay_onnx_state_destroy(state);
  relay_onnx_state_destroy(copy);
  relay_onnx_state_destroy(NULL);
  return 0;
}
