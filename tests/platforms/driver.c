/* driver INPUTS OUTPUTS LIBRARY: runs a model once. In the files, a tensor is its rank, its dims and its size in bytes
 * as int64s, and then its data. With CREATE defined, the model is linked in. */
#include <stdio.h>
#include <stdlib.h>

#include "relay_onnx.h"

enum { MOST_TENSORS = 64, REFUSED = 3 };

static void *read_bytes(FILE *file, size_t size) {
  void *data = malloc(size + 1);
  if (!data || fread(data, 1, size, file) != size) abort();
  return data;
}

static int64_t read_number(FILE *file) {
  int64_t number;
  if (fread(&number, sizeof number, 1, file) != 1) abort();
  return number;
}

static void write_tensor(FILE *file, RelayOnnxTensor tensor) {
  fwrite(&(int64_t){tensor.rank}, sizeof(int64_t), 1, file);
  fwrite(tensor.shape, sizeof(int64_t), (size_t)tensor.rank, file);
  fwrite(&(int64_t){(int64_t)tensor.size}, sizeof(int64_t), 1, file);
  fwrite(tensor.data, 1, tensor.size, file);
}

int main(int argc, char **argv) {
  static RelayOnnxTensor inputs[MOST_TENSORS];
  static RelayOnnxTensor outputs[MOST_TENSORS];
  if (argc != 4) abort();
#ifdef CREATE
  RelayOnnxModel *CREATE(int threads);
  RelayOnnxModel *model = CREATE(2);
#else
  RelayOnnxModel *model = relay_onnx_create(argv[3], 2);
#endif
  FILE *file = fopen(argv[1], "rb");
  for (int i = 0; i < relay_onnx_input_count(model); i++) {
    inputs[i].rank = (int)read_number(file);
    inputs[i].shape = read_bytes(file, (size_t)inputs[i].rank * sizeof(int64_t));
    inputs[i].size = (size_t)read_number(file);
    inputs[i].data = read_bytes(file, inputs[i].size);
  }
  fclose(file);
  if (!model || relay_onnx_run(model, inputs, outputs) != 0) {
    fputs(relay_onnx_last_error(), stderr);
    return REFUSED;
  }
  file = fopen(argv[2], "wb");
  for (int i = 0; i < relay_onnx_output_count(model); i++) write_tensor(file, outputs[i]);
  relay_onnx_destroy(model);
  return fclose(file);
}
